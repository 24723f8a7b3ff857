"""Runs half of the VAE in overlapping tiles when a GPU has no room for the whole picture.

That is not exact: the VAE's norms and its attention then see a tile and not the picture. Lengths are in
cells, the latent's unit of height and width.
"""

import itertools
import logging
from collections.abc import Callable

import torch
from torch import Tensor

_log = logging.getLogger(__name__)

_TILE_SIDES = (64, 32, 16)  # 512 to 128 pixels

Network = Callable[[Tensor], Tensor]


def within_memory(network: Network, x: Tensor, cell: int) -> Tensor:
    """`network(x)` in float32: whole, or else in the largest tiles that fit. `cell` is in units of `x`."""
    smaller = (side for side in _TILE_SIDES if side * cell < max(x.shape[2:]))
    side = None
    while True:
        try:
            return _in_tiles(network, x, cell, side) if side else network(x).float()
        except torch.OutOfMemoryError:
            # The next attempt is made outside this block, whose traceback holds the last one's tensors.
            if (side := next(smaller, None)) is None:
                raise
        _log.warning("the VAE ran out of memory; trying tiles of %d latent cells, which is not exact", side)


def _in_tiles(network: Network, x: Tensor, cell: int, side: int) -> Tensor:
    rows, columns = (length // cell for length in x.shape[2:])
    height, width = min(side, rows), min(side, columns)
    total = weights = None
    for top, left in itertools.product(_starts(rows, height), _starts(columns, width)):
        tile = network(x[_window(top, left, height, width, cell)].contiguous()).float()
        scale = tile.shape[2] // height
        if total is None or weights is None:
            total = tile.new_zeros(*tile.shape[:2], rows * scale, columns * scale)
            weights = torch.zeros_like(total[:1, :1])
        weight = _fade(tile.shape[2], tile.device)[:, None] * _fade(tile.shape[3], tile.device)
        window = _window(top, left, height, width, scale)
        total[window] += tile * weight
        weights[window] += weight
    assert total is not None and weights is not None
    return total / weights


def _starts(length: int, side: int) -> list[int]:
    """Tiles overlap by at least a quarter, and the last ends at the edge, so all have one shape."""
    return [*range(0, length - side, side - side // 4), length - side]


def _window(top: int, left: int, height: int, width: int, scale: int) -> tuple[slice, ...]:
    rows, columns = slice(top * scale, (top + height) * scale), slice(left * scale, (left + width) * scale)
    return slice(None), slice(None), rows, columns


def _fade(length: int, device: torch.device) -> Tensor:
    """A tile counts less towards its edges, where it has seen padding in place of its neighbours."""
    rising = torch.arange(length, device=device) + 0.5
    return torch.minimum(rising, rising.flip(0))
