"""Queues one step on the device without waiting for it. Between steps, only the pool holds a job's state."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_omni.ar.contract import Draw
from triton_omni.ar.pytorch.attention import Chunk, SeparateRows
from triton_omni.ar.pytorch.messages import ScheduledChunk, Step
from triton_omni.ar.pytorch.pool import KvPool, row_of
from triton_omni.ar.sampling import sample_rows
from triton_omni.bagel.layers.cache import PagedRows
from triton_omni.bagel.layers.kernels import RotaryEmbedding
from triton_omni.bagel.model.models import TextModel
from triton_omni.bagel.model.transformer import TokenGroup, run_layers
from triton_omni.device.copies import Download, upload

_PENDING = -1  # in place of an id: the token that the job sampled last


class Runner:
    """Runs a step so that no job's result depends on the others. On a CPU, the projections ensure that."""

    def __init__(self, model: TextModel, pool: KvPool) -> None:
        self._model, self._pool, self._device = model, pool, pool.kv.device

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
        tokens = self._sample(rows, [draw for _, draw in sampling])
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

    def _sample(self, rows: Tensor, draws: Sequence[Draw]) -> Tensor:
        return sample_rows(self._model.lm_head(rows, separate_rows=True), draws)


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
