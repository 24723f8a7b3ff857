"""Computes one step. It keeps nothing between steps but what lies in the pool."""

import torch
from torch import Tensor

from triton_omni.ar.pytorch.messages import Piece, Step
from triton_omni.ar.pytorch.pool import KvPool, PagedAttention, Rows
from triton_omni.ar.sampling import sample
from triton_omni.bagel.models import TextModel
from triton_omni.bagel.transformer import Rotation, TokenGroup, run_layers


class Runner:
    def __init__(self, model: TextModel, pool: KvPool) -> None:
        self._model, self._pool = model, pool

    @torch.no_grad()
    def run(self, step: Step) -> list[int]:
        """Return a token for each piece that samples, in the step's order."""
        # Single tokens share their matrix products; a chunk has its own, in a shape that only it decides.
        batches = [[piece] for piece in step.pieces if piece.tokens > 1]
        if singles := [piece for piece in step.pieces if piece.tokens == 1]:
            batches.append(singles)
        outputs = run_layers([self._group(batch) for batch in batches])

        last_hidden: dict[str, Tensor] = {}
        for batch, hidden in zip(batches, outputs, strict=True):
            if hidden is not None:
                last_hidden.update(zip((piece.job_id for piece in batch), hidden[-len(batch) :], strict=True))
        sampling = [(piece, piece.decoding) for piece in step.pieces if piece.decoding]
        if not sampling:
            return []

        rows = torch.stack([last_hidden[piece.job_id] for piece, _ in sampling])
        logits = self._model.lm_head(rows, separate_rows=True)
        tokens = []
        for (piece, decoding), row in zip(sampling, logits, strict=True):
            tokens.append(sample(row, decoding, piece.draw))
            self._pool.pending[self._slot(piece, piece.tokens)] = tokens[-1]
        return torch.stack(tokens).tolist()

    def _group(self, batch: list[Piece]) -> TokenGroup:
        device = self._pool.kv.device
        ids = [
            torch.tensor(piece.ids, device=device) if piece.ids else self._pool.pending[self._slot(piece, 0)]
            for piece in batch
        ]
        positions = [piece.first_position + offset for piece in batch for offset in range(piece.tokens)]
        return TokenGroup(
            expert=self._model.text_expert,
            embeddings=self._model.embed_tokens(torch.cat(ids)),
            rotation=Rotation(torch.tensor(positions, device=device), self._pool.config),
            attention=PagedAttention(self._pool, batch),
            kv_only=not any(piece.decoding for piece in batch),
            separate_rows=batch[0].tokens == 1,
        )

    def _slot(self, piece: Piece, offset: int) -> Rows:
        slot = piece.first_slot + offset
        return self._pool.rows(piece.blocks, range(slot, slot + 1))
