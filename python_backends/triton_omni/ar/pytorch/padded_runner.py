"""The runner for a GPU, where a kernel's rounding depends on its shape. So it pads decoding to one shape.

The padding costs little, as a step spends its time reading the weights.
"""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.ar.contract import Draw
from triton_omni.ar.processor import LogitsProcessor
from triton_omni.ar.pytorch.attention import PaddedSeparateRows
from triton_omni.ar.pytorch.messages import ScheduledChunk
from triton_omni.ar.pytorch.pool import KvPool
from triton_omni.ar.pytorch.runner import Runner, run_rows, token_facts
from triton_omni.ar.sampling import SAMPLED_ROWS, sample_step
from triton_omni.bagel.layers.cache import PagedRows, PageTable
from triton_omni.bagel.linear import Linear
from triton_omni.bagel.model.models import TextModel
from triton_omni.bagel.spec.config import BLOCK_TOKENS, blocks_for
from triton_omni.device.copies import upload
from triton_omni.device.graphs import Capture, Computation

_log = logging.getLogger(__name__)

BATCH_ROWS = 64
_FACTS = 4  # the numbers that `token_facts` returns for each token
_TRIED_ROWS = 32  # another order of summation changes about one bfloat16 result in a thousand


class PaddedRunner(Runner):
    """It decodes in batches of exactly `rows`. With the paged kernel, a batch is one CUDA graph."""

    @torch.no_grad()
    def __init__(self, model: TextModel, pool: KvPool, capture: Capture, rows: int = BATCH_ROWS) -> None:
        super().__init__(model, pool)
        self._rows = rows
        most_blocks = min(pool.scratch_block, blocks_for(pool.config.context))
        self._table = upload(self._make_table([], most_blocks), self._device)
        self._replay: Computation | None = None
        if not model.text_expert.kernels.is_plain("paged_attention"):  # the plain one pads to the longest row
            batch = partial(_run_table, model, pool, self._table)
            batch()
            self._replay = capture(batch)

    def _decode(self, chunks: Sequence[ScheduledChunk]) -> Sequence[Tensor]:
        batches = (chunks[start : start + self._rows] for start in range(0, len(chunks), self._rows))
        return [row for batch in batches for row in self._decode_batch(batch)[: len(batch)]]

    def _decode_batch(self, chunks: Sequence[ScheduledChunk]) -> Tensor:
        used = self._make_table(chunks, max(blocks_for(chunk.first_slot + 1) for chunk in chunks))
        self._table[:, : used.shape[1]] = upload(used, self._device)
        if self._replay:
            return self._replay()
        ids, positions, written, _ = self._table[:, :_FACTS].T
        attention = PaddedSeparateRows(self._pool, chunks, written)
        return run_rows(self._model, self._pool, ids, positions, attention)

    def _sample(
        self, rows: Tensor, draws: Sequence[Draw], processors: Sequence[LogitsProcessor | None]
    ) -> Tensor:
        padded, tokens = functional.pad(rows, (0, 0, 0, -len(rows) % self._rows)), []
        for start in range(0, len(rows), self._rows):
            batch = slice(start, start + self._rows)
            logits = self._model.lm_head(padded[batch], separate_rows=True)
            tokens.append(sample_step(logits, draws[batch], processors[batch], SAMPLED_ROWS))
        return torch.cat(tokens)[: len(rows)]

    def _make_table(self, chunks: Sequence[ScheduledChunk], blocks: int) -> Tensor:
        """Make a row of facts and blocks for each token. Padding rows run one token in the scratch block."""
        table, scratch = np.zeros((self._rows, _FACTS + blocks), np.int64), self._pool.scratch_block
        table[:, : _FACTS + 1] = 0, 0, scratch * BLOCK_TOKENS, 1, scratch
        for row, chunk, facts in zip(table, chunks, token_facts(chunks), strict=False):
            own = facts + chunk.blocks[: blocks_for(chunk.first_slot + 1)]
            row[: len(own)] = own
        return torch.from_numpy(table)


def _run_table(model: TextModel, pool: KvPool, table: Tensor) -> Tensor:
    """Run one batch. As a method, its graph would keep the runner and model alive in a reference cycle."""
    ids, positions, written, lengths = table[:, :_FACTS].T.contiguous()
    pages = PageTable(table[:, _FACTS:], lengths)
    attention = PagedRows(pool.layers, written, pages, model.text_expert.kernels.paged_attention)
    return run_rows(model, pool, ids, positions, attention)


@torch.no_grad()
def choose_rows(model: TextModel) -> int:
    """Find the largest batch in which a row's index does not change its result, by trying each size."""
    projections = [each for each in model.text_expert.layer(0).children() if isinstance(each, Linear)]
    weight, generator = model.embed_tokens.weight, torch.Generator().manual_seed(0)

    def places_agree(projection: Linear, rows: int) -> bool:
        tried = torch.randn(_TRIED_ROWS, 1, projection.in_features, generator=generator).to(weight)
        products = (projection(row.repeat(rows, 1), separate_rows=True) for row in tried)
        return all(torch.equal(product[1:], product[:-1]) for product in products)

    rows = BATCH_ROWS
    while rows > 1 and not all(places_agree(each, rows) for each in (*projections, model.lm_head)):
        rows //= 2
    if rows < BATCH_ROWS:
        _log.warning(
            "on %s a product rounds a row by its place among %d, so decoding takes %d rows at a time",
            *(weight.device, 2 * rows, rows),
        )
    return rows
