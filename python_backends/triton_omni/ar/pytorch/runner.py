"""Queues one step on the device without waiting for it. The pool and `processors` hold a job's state."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from triton_omni.ar.contract import Draw
from triton_omni.ar.processor import LogitsProcessor
from triton_omni.ar.pytorch.attention import Chunk, SeparateRows
from triton_omni.ar.pytorch.messages import ScheduledChunk, Step
from triton_omni.ar.pytorch.pool import KvPool, row_of
from triton_omni.ar.sampling import sample_step
from triton_omni.bagel.layers.cache import PagedRows
from triton_omni.bagel.layers.kernels import RotaryEmbedding
from triton_omni.bagel.model.models import TextModel
from triton_omni.bagel.model.transformer import TokenGroup, run_layers
from triton_omni.device.copies import Download, upload

_PENDING = -1  # in place of an id: the token that the job sampled last
_MASK_WAIT_S = 0.005  # a step waits so long for its masks, which is about a GPU's forward pass


class Runner:
    """Runs a step so that no job's result depends on the others. On a CPU, the projections ensure that."""

    def __init__(self, model: TextModel, pool: KvPool) -> None:
        self._model, self._pool, self._device = model, pool, pool.kv.device
        self.processors: dict[str, LogitsProcessor] = {}  # of the open jobs that have one

    @torch.no_grad()
    def run(self, step: Step) -> Download:
        """Queue a step. Its result is a token for each chunk that samples, and arrives after all its KV."""
        last_hidden: dict[str, Tensor] = {}  # the final state of each job's last token
        for chunk in step.chunks:
            if chunk.tokens > 1 and (hidden := self._prefill(chunk)) is not None:
                last_hidden[chunk.job_id] = hidden[-1]
        if singles := [chunk for chunk in step.chunks if chunk.tokens == 1]:
            last_hidden.update(zip((chunk.job_id for chunk in singles), self._decode(singles), strict=True))

        sampling = [(chunk, chunk.draw) for chunk in step.chunks if chunk.draw]
        if not sampling:
            return Download(self._pool.pending[:0])
        rows = torch.stack([last_hidden[chunk.job_id] for chunk, _ in sampling])
        tokens = self._sample(rows, [draw for _, draw in sampling], self._ready_processors(sampling))
        following = [row_of(chunk.blocks, chunk.first_slot + chunk.tokens) for chunk, _ in sampling]
        self._pool.pending.index_copy_(0, upload(torch.tensor(following), self._device), tokens)
        return Download(tokens)

    def _prefill(self, chunk: ScheduledChunk) -> Tensor | None:
        """Run one chunk with matrix products of its own, so that other jobs cannot change their shape."""
        ids, positions, written, _ = upload(torch.tensor(token_facts([chunk])), self._device).T
        rotation, attention = RotaryEmbedding(positions, self._pool.config), Chunk(self._pool, chunk, written)
        embeddings, unread = self._model.embed_tokens(ids), chunk.draw is None
        return run_layers([TokenGroup(self._model.text_expert, embeddings, rotation, attention, unread)])[0]

    def _decode(self, chunks: Sequence[ScheduledChunk]) -> Sequence[Tensor]:
        ids, positions, written, _ = upload(torch.tensor(token_facts(chunks)), self._device).T
        attention = SeparateRows(self._pool, chunks, written)
        return run_rows(self._model, self._pool, ids, positions, attention).unbind()

    def _ready_processors(
        self, sampling: Sequence[tuple[ScheduledChunk, Draw]]
    ) -> list[LogitsProcessor | None]:
        """Leave out a processor whose mask is late. Its job gets a token that must not be used."""
        processors = [(self.processors.get(chunk.job_id), draw.number) for chunk, draw in sampling]
        for processor, _ in processors:
            if processor:
                processor.await_token()
        until = time.monotonic() + _MASK_WAIT_S
        return [each if each and each.is_ready(number, until) else None for each, number in processors]

    def _sample(
        self, rows: Tensor, draws: Sequence[Draw], processors: Sequence[LogitsProcessor | None]
    ) -> Tensor:
        return sample_step(self._model.lm_head(rows, separate_rows=True), draws, processors)


def run_rows(
    model: TextModel, pool: KvPool, ids: Tensor, positions: Tensor, attention: SeparateRows | PagedRows
) -> Tensor:
    """Run one token for each job, and return their final states."""
    embeddings = model.embed_tokens(torch.where(ids == _PENDING, pool.pending[attention.written], ids))
    rotation = RotaryEmbedding(positions, pool.config)
    (hidden,) = run_layers(
        [TokenGroup(model.text_expert, embeddings, rotation, attention, separate_rows=True)]
    )
    assert hidden is not None
    return hidden


def token_facts(chunks: Sequence[ScheduledChunk]) -> list[tuple[int, ...]]:
    """Return each token's id, its position, its row in the pool, and the number of slots that it sees."""
    return [
        (
            token,
            chunk.first_position + n,
            row_of(chunk.blocks, chunk.first_slot + n),
            chunk.first_slot + n + 1,
        )
        for chunk in chunks
        for n, token in enumerate(chunk.ids or (_PENDING,))
    ]
