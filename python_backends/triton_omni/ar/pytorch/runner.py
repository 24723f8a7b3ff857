"""Queues one step on the device without waiting for it. Between steps, only the pool holds a job's state."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from triton_omni.ar.pytorch import padded_rows
from triton_omni.ar.pytorch.attention import FusedChunk, MaskedChunk, SeparateRows
from triton_omni.ar.pytorch.graphs import Capture, Graphs
from triton_omni.ar.pytorch.messages import Piece, Step
from triton_omni.ar.pytorch.pool import KvPool, row_of
from triton_omni.ar.sampling import sample_rows
from triton_omni.bagel.models import TextModel
from triton_omni.bagel.transformer import Attention, Rotation, TokenGroup, run_layers
from triton_omni.kv.copies import Download, upload

_PENDING = -1  # in place of an id: the token that the job sampled last


class Runner:
    """No shape depends on a job's neighbours, so on a CPU none of its bits do."""

    _chunk_attention: Callable[[KvPool, Piece], Attention] = MaskedChunk

    def __init__(self, model: TextModel, pool: KvPool) -> None:
        self._model, self._pool, self._device = model, pool, pool.kv.device

    @torch.no_grad()
    def run(self, step: Step) -> Download:
        """A token for each piece that samples, in the step's order. They arrive once all KV is written."""
        # Single tokens share their matrix products; a chunk has its own, in a shape that only it decides.
        last_hidden = {piece.job_id: self._prefill(piece) for piece in step.pieces if piece.tokens > 1}
        if singles := [piece for piece in step.pieces if piece.tokens == 1]:
            last_hidden.update(self._decode(singles))

        sampling = [(piece, piece.decoding) for piece in step.pieces if piece.decoding]
        if not sampling:
            return Download(self._pool.pending[:0])
        rows = torch.stack([hidden for p, _ in sampling if (hidden := last_hidden[p.job_id]) is not None])
        logits = self._model.lm_head(rows, separate_rows=True)
        tokens = sample_rows(logits, [(decoding, piece.draw) for piece, decoding in sampling])
        following = [row_of(piece.blocks, piece.first_slot + piece.tokens) for piece, _ in sampling]
        self._pool.pending.index_copy_(0, upload(torch.tensor(following), self._device), tokens)
        return Download(tokens)

    def _prefill(self, piece: Piece) -> Tensor | None:
        """The last token's final state, if a token is sampled from it."""
        ids = upload(torch.tensor(piece.ids), self._device)
        positions = torch.arange(piece.first_position, piece.first_position + len(ids), device=self._device)
        rotation, attention = Rotation(positions, self._pool.config), self._chunk_attention(self._pool, piece)
        embeddings, unread = self._model.embed_tokens(ids), piece.decoding is None
        (hidden,) = run_layers([TokenGroup(self._model.text_expert, embeddings, rotation, attention, unread)])
        return None if hidden is None else hidden[-1]

    def _decode(self, pieces: Sequence[Piece]) -> dict[str, Tensor]:
        ids, positions, _, written = upload(_table(pieces), self._device).T
        hidden = self._run_rows(ids, positions, written, SeparateRows(self._pool, pieces, written))
        return dict(zip((piece.job_id for piece in pieces), hidden, strict=True))

    def _run_rows(self, ids: Tensor, positions: Tensor, written: Tensor, attention: Attention) -> Tensor:
        embeddings = self._model.embed_tokens(torch.where(ids == _PENDING, self._pool.pending[written], ids))
        rotation = Rotation(positions, self._pool.config)
        group = TokenGroup(self._model.text_expert, embeddings, rotation, attention, separate_rows=True)
        (hidden,) = run_layers([group])
        assert hidden is not None
        return hidden


class GraphRunner(Runner):
    """For a GPU: fused attention, and decoding rows padded to the shapes of a few replayed graphs."""

    _chunk_attention = FusedChunk

    def __init__(self, model: TextModel, pool: KvPool, capture: Capture) -> None:
        super().__init__(model, pool)
        self._graphs = Graphs(self._run_table, capture)

    def _decode(self, pieces: Sequence[Piece]) -> dict[str, Tensor]:
        last_hidden: dict[str, Tensor] = {}
        for batch in padded_rows.split(pieces):
            rows = padded_rows.padded(batch)
            table = upload(torch.cat([_table(rows), padded_rows.block_table(rows)], 1), self._device)
            last_hidden.update(zip((piece.job_id for piece in batch), self._graphs(table), strict=False))
        return last_hidden

    def _run_table(self, table: Tensor) -> Tensor:
        (ids, positions, slots, written), blocks = table[:, :4].T, table[:, 4:]
        attention = padded_rows.PaddedRows(self._pool, blocks, slots, written)
        return self._run_rows(ids, positions, written, attention)


def _table(pieces: Sequence[Piece]) -> Tensor:
    """For each single token: its id, its position, its slot, and that slot's row in the pool."""
    return torch.tensor(
        [
            (p.ids[0] if p.ids else _PENDING, p.first_position, p.first_slot, row_of(p.blocks, p.first_slot))
            for p in pieces
        ]
    )
