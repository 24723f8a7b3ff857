"""The VAE in tiles, when the whole picture does not fit."""

import logging
import weakref

import pytest
import torch
from torch.nn import functional

from triton_omni.bagel import demo, tiling
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.loader import load_part


class Cramped:
    """A network that runs out of memory on inputs of more than `side` squared."""

    def __init__(self, network, side):
        self.shapes, self._network, self._side, self._held = [], network, side, lambda: None

    def __call__(self, x):
        assert self._held() is None, "the failed attempt's tensors are still held"
        if x.shape[2] * x.shape[3] > self._side**2:
            self._held = weakref.ref(activations := x.clone())
            raise torch.OutOfMemoryError(f"no room for {activations.shape}")
        self.shapes.append(tuple(x.shape[2:]))
        return self._network(x)


def grow(x):
    return functional.interpolate(x, scale_factor=8)[:, :2]


def shrink(x):
    return functional.avg_pool2d(x, 8)


@pytest.mark.parametrize(("network", "cell"), [(grow, 1), (shrink, 8)])
@pytest.mark.parametrize(("cells", "tile"), [((70, 46), (32, 32)), ((6, 200), (6, 64)), ((32, 32), (32, 32))])
def test_the_largest_tiles_that_fit_cover_the_picture_exactly(network, cell, cells, tile, caplog):
    x = torch.randn(1, 3, cells[0] * cell, cells[1] * cell)
    with caplog.at_level(logging.WARNING):
        found = tiling.within_memory(cramped := Cramped(network, 32 * cell), x, cell)
    torch.testing.assert_close(found, network(x))
    assert set(cramped.shapes) == {(tile[0] * cell, tile[1] * cell)}
    assert ("not exact" in caplog.text) == (cells != tile)


def test_tiles_that_disagree_fade_into_each_other():
    ramp = torch.arange(56.0).expand(1, 1, 32, 56)
    means = Cramped(lambda x: x.mean().expand_as(x), 32)  # 15.5 on the left, 39.5 on the right
    assert tiling.within_memory(means, ramp, 1).diff().abs().max() <= 24 / 8 + 1e-4


def test_without_room_for_the_smallest_tile_the_error_stands():
    with pytest.raises(torch.OutOfMemoryError):
        tiling.within_memory(Cramped(grow, 8), torch.zeros(1, 3, 40, 40), 1)


def test_the_trained_vae_gives_nearly_the_same_picture_in_tiles(monkeypatch):
    monkeypatch.setattr(tiling, "_TILE_SIDES", (8,))  # the size that it was trained on
    vae = load_part(Checkpoint(demo.CHECKPOINT), "vae", torch.float32)
    pixels = torch.ones(1, 3, 64, 96)
    pixels[:, 1:, 16:48, 24:72] = -1
    noise = torch.zeros(16 * 8 * 12)
    whole = vae.decode(vae.encode(pixels, noise))
    encoder, decoder = Cramped(vae.encoder.forward, 64), Cramped(vae.decoder.forward, 8)
    vae.encoder.forward, vae.decoder.forward = encoder, decoder
    tiled = vae.decode(vae.encode(pixels, noise))
    assert (encoder.shapes, decoder.shapes) == ([(64, 64)] * 2, [(8, 8)] * 2)
    assert 0 < (tiled - whole).abs().mean() < 0.05
