"""What the device can do with no server around it."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.bagel.config import TransformerConfig
from triton_omni.bagel.layers.linear import Linear
from triton_omni.bagel.layers.tuning import tune
from triton_omni.bagel.transformer import Layer

_SUSTAINED_S, _MOST_CALLS = 5, 200


def linear_rate(config: TransformerConfig, rows: int, device: torch.device, dtype: torch.dtype) -> float:
    """FLOPS of plain `linear` on the widest projection."""
    x, weight = (torch.randn(n, config.width, device=device).to(dtype) for n in (rows, config.mlp_width))
    return 2 * rows * weight.numel() / _sustained_seconds(lambda: functional.linear(x, weight))


def projection_flops(config: TransformerConfig) -> int:
    """For one token's pass through one expert."""
    return 2 * config.layers * sum(linear.weight.numel() for linear in _one_layer(config))


class Projections:
    """A decoding step's projections alone, on the server's own kernels and without padding."""

    @torch.no_grad()
    def __init__(
        self, config: TransformerConfig, device: torch.device, dtype: torch.dtype, quantize: str | None
    ) -> None:
        self._layers, self._device, self._dtype = config.layers, device, dtype
        self._layer = _one_layer(config)
        self._head = Linear(config.width, config.vocabulary, bias=False, device="meta")
        for linear in (*self._layer, self._head):
            for parameter in linear.to(dtype).to_empty(device=device).parameters():
                parameter.uniform_(-0.03, 0.03)
            tune(linear, None if linear is self._head else quantize)

    def seconds(self, rows: int) -> float:
        return self._layers * self._time(self._layer, rows) + self._time([self._head], rows)

    @torch.no_grad()
    def _time(self, linears: list[Linear], rows: int) -> float:
        inputs = [
            torch.randn(rows, each.in_features, device=self._device).to(self._dtype) for each in linears
        ]
        return _sustained_seconds(lambda: [linear(x) for linear, x in zip(linears, inputs, strict=True)][-1])


def _one_layer(config: TransformerConfig) -> list[Linear]:
    with torch.device("meta"):
        return [module for module in Layer(config).modules() if isinstance(module, Linear)]


def _sustained_seconds(work: Callable[[], Tensor]) -> float:
    """The median over some seconds: a request, too, cannot pick a shared machine's best moment."""
    times: list[float] = []
    while len(times) < 2 or (sum(times) < _SUSTAINED_S and len(times) < _MOST_CALLS):
        start = time.perf_counter()
        work()[0, 0].item()  # waits for a GPU
        times.append(time.perf_counter() - start)
    return statistics.median_low(times)
