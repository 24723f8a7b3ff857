"""The few shapes that decoding rows are padded to, so that each can have a CUDA graph."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from triton_omni.ar.pytorch.messages import ScheduledChunk
from triton_omni.bagel.config import BLOCK_TOKENS, blocks_for

_ROWS = (1, 2, 4, 8, 16, 32, 64)
_FEWEST_BLOCKS = 32
_GATHERED_SLOTS = 1 << 18  # in one batch, a layer at a time: 0.5 GB for BAGEL-7B


class Shape(NamedTuple):
    rows: int
    blocks: int  # in each row's table


class BatchShapes:
    """Attention that `gathers` pays for a table's whole width, so it gets several widths."""

    def __init__(self, most_blocks: int, gathers: bool) -> None:
        widths = [most_blocks]
        while gathers and widths[0] > _FEWEST_BLOCKS:
            widths.insert(0, -(-widths[0] // 2))
        self.all = [  # the cheapest first
            Shape(rows, blocks)
            for blocks in widths
            for rows in _ROWS
            if not gathers or rows == 1 or rows * blocks * BLOCK_TOKENS <= _GATHERED_SLOTS
        ]

    def split(self, chunks: Sequence[ScheduledChunk]) -> Iterator[tuple[list[ScheduledChunk], Shape]]:
        """The longest rows first, as many at a time as a shape of their width holds."""
        rest = sorted(chunks, key=lambda chunk: -chunk.first_slot)
        while rest:
            needed = blocks_for(rest[0].first_slot + 1)
            width = next(shape.blocks for shape in self.all if shape.blocks >= needed)
            shapes = [shape for shape in self.all if shape.blocks == width]
            shape = next((shape for shape in shapes if shape.rows >= len(rest)), shapes[-1])
            yield rest[: shape.rows], shape
            rest = rest[shape.rows :]
