"""Cuts images into patches and joins them again, and embeds a patch's position."""

import torch
from torch import Tensor


def patchify(images: Tensor, patch: int) -> Tensor:
    """`[batch, channels, height, width]` to `[batch, patches, row * column * channel]`, row by row."""
    tiles: Tensor = images.unflatten(3, (-1, patch)).unflatten(2, (-1, patch))
    return tiles.permute(0, 2, 4, 3, 5, 1).flatten(3).flatten(1, 2)


def unpatchify(patches: Tensor, patch: int, rows: int) -> Tensor:
    """The inverse of `patchify`, for an image `rows` patches high."""
    tiles: Tensor = patches.unflatten(2, (patch, patch, -1)).unflatten(1, (rows, -1))
    return tiles.permute(0, 5, 1, 3, 2, 4).flatten(4).flatten(2, 3)


class PositionTable(torch.nn.Module):
    """One vector for each place in a square grid. An image uses the top left corner."""

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.side = side
        self.weight = torch.nn.Parameter(torch.zeros(side * side, width))

    def forward(self, rows: int, columns: int) -> Tensor:
        return self.weight.view(self.side, self.side, -1)[:rows, :columns].flatten(0, 1)
