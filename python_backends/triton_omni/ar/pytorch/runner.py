"""Queues one step on the device without waiting for it. Between steps, only the pool holds a job's state."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from triton_omni.ar.pytorch.attention import Chunks, SeparateRows
from triton_omni.ar.pytorch.batch_shapes import BatchShapes, Shape
from triton_omni.ar.pytorch.messages import ScheduledChunk, Step
from triton_omni.ar.pytorch.pool import KvPool, row_of
from triton_omni.ar.sampling import sample_rows
from triton_omni.bagel.config import BLOCK_TOKENS, blocks_for
from triton_omni.bagel.layers.cache import PagedRows, PageTable
from triton_omni.bagel.layers.rotary import RotaryEmbedding
from triton_omni.bagel.models import TextModel
from triton_omni.bagel.transformer import TokenGroup, run_layers
from triton_omni.kv.copies import Download, upload
from triton_omni.kv.graphs import Capture, Work

_PENDING = -1  # in place of an id: the token that the job sampled last
_FACTS = 4  # that `_tokens` gives of each token

LastHidden = dict[str, Tensor]  # the final state of each job's last token


class Runner:
    """No shape depends on a job's neighbours, so on a CPU none of its bits do."""

    def __init__(self, model: TextModel, pool: KvPool) -> None:
        self._model, self._pool, self._device = model, pool, pool.kv.device

    @torch.no_grad()
    def run(self, step: Step) -> Download:
        """A token for each chunk that samples, in the step's order. They arrive once all KV is written."""
        last_hidden: LastHidden = {}
        if prefills := [chunk for chunk in step.chunks if chunk.tokens > 1]:
            last_hidden |= self._prefill(prefills)
        if singles := [chunk for chunk in step.chunks if chunk.tokens == 1]:
            last_hidden |= self._decode(singles)

        sampling = [(chunk, chunk.decoding) for chunk in step.chunks if chunk.decoding]
        if not sampling:
            return Download(self._pool.pending[:0])
        rows = torch.stack([last_hidden[chunk.job_id] for chunk, _ in sampling])
        logits = self._model.lm_head(rows, separate_rows=True)
        tokens = sample_rows(logits, [(decoding, chunk.draw) for chunk, decoding in sampling])
        following = [row_of(chunk.blocks, chunk.first_slot + chunk.tokens) for chunk, _ in sampling]
        self._pool.pending.index_copy_(0, upload(torch.tensor(following), self._device), tokens)
        return Download(tokens)

    def _prefill(self, chunks: Sequence[ScheduledChunk]) -> LastHidden:
        """Each chunk has matrix products of its own, in a shape that only it decides."""
        return {job: last for chunk in chunks for job, last in self._prefill_together([chunk]).items()}

    def _prefill_together(self, chunks: Sequence[ScheduledChunk]) -> LastHidden:
        ids, positions, written, _ = upload(torch.tensor(_tokens(chunks)), self._device).T
        rotation, attention = (
            RotaryEmbedding(positions, self._pool.config),
            Chunks(self._pool, chunks, written),
        )
        embeddings, unread = self._model.embed_tokens(ids), not any(chunk.decoding for chunk in chunks)
        (hidden,) = run_layers([TokenGroup(self._model.text_expert, embeddings, rotation, attention, unread)])
        if hidden is None:
            return {}
        ends = accumulate(chunk.tokens for chunk in chunks)
        return {chunk.job_id: hidden[end - 1] for chunk, end in zip(chunks, ends, strict=True)}

    def _decode(self, chunks: Sequence[ScheduledChunk]) -> LastHidden:
        ids, positions, written, _ = upload(torch.tensor(_tokens(chunks)), self._device).T
        hidden = _run_rows(self._model, self._pool, ids, positions, SeparateRows(self._pool, chunks, written))
        return dict(zip((chunk.job_id for chunk in chunks), hidden, strict=True))


class GraphRunner(Runner):
    """For a GPU: a packed prefill, and decoding rows padded to the shapes of graphs captured at start."""

    @torch.no_grad()
    def __init__(self, model: TextModel, pool: KvPool, capture: Capture) -> None:
        super().__init__(model, pool)
        gathers = model.text_expert.kernels.is_plain("paged_attention")
        self._shapes = BatchShapes(min(pool.scratch_block, blocks_for(pool.config.context)), gathers)
        self._graphs: dict[Shape, tuple[Tensor, Work]] = {}
        for shape in reversed(self._shapes.all):  # the largest first, so that the others reuse its memory
            table = upload(self._table([], shape), self._device)
            self._graphs[shape] = table, capture(partial(_run_table, model, pool, table))

    def _prefill(self, chunks: Sequence[ScheduledChunk]) -> LastHidden:
        return self._prefill_together(chunks)

    def _decode(self, chunks: Sequence[ScheduledChunk]) -> LastHidden:
        last_hidden: LastHidden = {}
        for batch, shape in self._shapes.split(chunks):
            table, replay = self._graphs[shape]
            used = self._table(batch, Shape(shape.rows, blocks_for(batch[0].first_slot + 1)))
            table[:, : used.shape[1]] = upload(used, self._device)
            last_hidden.update(zip((chunk.job_id for chunk in batch), replay(), strict=False))
        return last_hidden

    def _table(self, chunks: Sequence[ScheduledChunk], shape: Shape) -> Tensor:
        """Each token's facts and then its blocks. Spare rows run a first token in the scratch block."""
        table, scratch = np.zeros((shape.rows, _FACTS + shape.blocks), np.int64), self._pool.scratch_block
        table[:, : _FACTS + 1] = 0, 0, scratch * BLOCK_TOKENS, 1, scratch
        for row, chunk, facts in zip(table, chunks, _tokens(chunks), strict=False):
            own = facts + chunk.blocks[: blocks_for(chunk.first_slot + 1)]
            row[: len(own)] = own
        return torch.from_numpy(table)


def _run_table(model: TextModel, pool: KvPool, table: Tensor) -> Tensor:
    """No method, or a runner's graphs would keep it and the model alive until a garbage collection."""
    ids, positions, written, lengths = table[:, :_FACTS].T.contiguous()
    pages = PageTable(table[:, _FACTS:], lengths)
    attention = PagedRows(pool.layers, written, pages, model.text_expert.kernels.paged_attention)
    return _run_rows(model, pool, ids, positions, attention)


def _run_rows(
    model: TextModel, pool: KvPool, ids: Tensor, positions: Tensor, attention: SeparateRows | PagedRows
) -> Tensor:
    embeddings = model.embed_tokens(torch.where(ids == _PENDING, pool.pending[attention.written], ids))
    rotation = RotaryEmbedding(positions, pool.config)
    (hidden,) = run_layers(
        [TokenGroup(model.text_expert, embeddings, rotation, attention, separate_rows=True)]
    )
    assert hidden is not None
    return hidden


def _tokens(chunks: Sequence[ScheduledChunk]) -> list[tuple[int, ...]]:
    """For each token: its id, its position, its row in the pool, and how many slots it sees."""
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
