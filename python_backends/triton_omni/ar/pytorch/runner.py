"""Queues one step on the device without waiting for it. Between steps, only the pool holds a job's state."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from triton_omni.ar.pytorch.attention import Chunks, SeparateRows
from triton_omni.ar.pytorch.batch_shapes import BatchShapes, Shape
from triton_omni.ar.pytorch.graphs import Capture, Work
from triton_omni.ar.pytorch.messages import Piece, Step
from triton_omni.ar.pytorch.pool import KvPool, row_of
from triton_omni.ar.sampling import sample_rows
from triton_omni.bagel.config import BLOCK_TOKENS, blocks_for
from triton_omni.bagel.layers.cache import PagedRows, PageTable
from triton_omni.bagel.layers.rotary import Rotation
from triton_omni.bagel.models import TextModel
from triton_omni.bagel.transformer import TokenGroup, run_layers
from triton_omni.kv.copies import Download, upload

_PENDING = -1  # in place of an id: the token that the job sampled last
_FACTS = 4  # that `_tokens` gives of each token

LastHidden = dict[str, Tensor]  # the final state of each job's last token


class Runner:
    """No shape depends on a job's neighbours, so on a CPU none of its bits do."""

    def __init__(self, model: TextModel, pool: KvPool) -> None:
        self._model, self._pool, self._device = model, pool, pool.kv.device

    @torch.no_grad()
    def run(self, step: Step) -> Download:
        """A token for each piece that samples, in the step's order. They arrive once all KV is written."""
        last_hidden: LastHidden = {}
        if chunks := [piece for piece in step.pieces if piece.tokens > 1]:
            last_hidden |= self._prefill(chunks)
        if singles := [piece for piece in step.pieces if piece.tokens == 1]:
            last_hidden |= self._decode(singles)

        sampling = [(piece, piece.decoding) for piece in step.pieces if piece.decoding]
        if not sampling:
            return Download(self._pool.pending[:0])
        rows = torch.stack([last_hidden[piece.job_id] for piece, _ in sampling])
        logits = self._model.lm_head(rows, separate_rows=True)
        tokens = sample_rows(logits, [(decoding, piece.draw) for piece, decoding in sampling])
        following = [row_of(piece.blocks, piece.first_slot + piece.tokens) for piece, _ in sampling]
        self._pool.pending.index_copy_(0, upload(torch.tensor(following), self._device), tokens)
        return Download(tokens)

    def _prefill(self, pieces: Sequence[Piece]) -> LastHidden:
        """Each chunk has matrix products of its own, in a shape that only it decides."""
        return {job: last for piece in pieces for job, last in self._prefill_together([piece]).items()}

    def _prefill_together(self, pieces: Sequence[Piece]) -> LastHidden:
        ids, positions, written, _ = upload(torch.tensor(_tokens(pieces)), self._device).T
        rotation, attention = Rotation(positions, self._pool.config), Chunks(self._pool, pieces, written)
        embeddings, unread = self._model.embed_tokens(ids), not any(piece.decoding for piece in pieces)
        (hidden,) = run_layers([TokenGroup(self._model.text_expert, embeddings, rotation, attention, unread)])
        if hidden is None:
            return {}
        ends = accumulate(piece.tokens for piece in pieces)
        return {piece.job_id: hidden[end - 1] for piece, end in zip(pieces, ends, strict=True)}

    def _decode(self, pieces: Sequence[Piece]) -> LastHidden:
        ids, positions, written, _ = upload(torch.tensor(_tokens(pieces)), self._device).T
        hidden = _run_rows(self._model, self._pool, ids, positions, SeparateRows(self._pool, pieces, written))
        return dict(zip((piece.job_id for piece in pieces), hidden, strict=True))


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

    def _prefill(self, pieces: Sequence[Piece]) -> LastHidden:
        return self._prefill_together(pieces)

    def _decode(self, pieces: Sequence[Piece]) -> LastHidden:
        last_hidden: LastHidden = {}
        for batch, shape in self._shapes.split(pieces):
            table, replay = self._graphs[shape]
            used = self._table(batch, Shape(shape.rows, blocks_for(batch[0].first_slot + 1)))
            table[:, : used.shape[1]] = upload(used, self._device)
            last_hidden.update(zip((piece.job_id for piece in batch), replay(), strict=False))
        return last_hidden

    def _table(self, pieces: Sequence[Piece], shape: Shape) -> Tensor:
        """Each token's facts and then its blocks. Spare rows run a first token in the scratch block."""
        table, scratch = np.zeros((shape.rows, _FACTS + shape.blocks), np.int64), self._pool.scratch_block
        table[:, : _FACTS + 1] = 0, 0, scratch * BLOCK_TOKENS, 1, scratch
        for row, piece, facts in zip(table, pieces, _tokens(pieces), strict=False):
            own = facts + piece.blocks[: blocks_for(piece.first_slot + 1)]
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
    rotation = Rotation(positions, pool.config)
    (hidden,) = run_layers(
        [TokenGroup(model.text_expert, embeddings, rotation, attention, separate_rows=True)]
    )
    assert hidden is not None
    return hidden


def _tokens(pieces: Sequence[Piece]) -> list[tuple[int, ...]]:
    """For each token: its id, its position, its row in the pool, and how many slots it sees."""
    return [
        (
            token,
            piece.first_position + n,
            row_of(piece.blocks, piece.first_slot + n),
            piece.first_slot + n + 1,
        )
        for piece in pieces
        for n, token in enumerate(piece.ids or (_PENDING,))
    ]
