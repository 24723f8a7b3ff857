"""What the device can do with no server around it."""

import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.bagel.config import TransformerConfig
from triton_omni.bagel.kernels import Linear
from triton_omni.bagel.transformer import Layer
from triton_omni.bagel.tuning import tune

_PATIENCE_S, _MOST_TRIES = 5, 50


def linear_rate(config: TransformerConfig, rows: int, device: torch.device, dtype: torch.dtype) -> float:
    """FLOPS of plain `linear` on the widest projection."""
    x, weight = (torch.randn(n, config.width, device=device).to(dtype) for n in (rows, config.mlp_width))
    return 2 * rows * weight.numel() / _best_seconds(lambda: functional.linear(x, weight))


def projection_flops(config: TransformerConfig) -> int:
    """For one token's pass through one expert."""
    return 2 * config.layers * sum(linear.weight.numel() for linear in _one_layer(config))


@torch.no_grad()
def projection_seconds(
    config: TransformerConfig, rows: list[int], device: torch.device, dtype: torch.dtype, quantize: str | None
) -> list[float]:
    """A decoding step's projections alone, on the server's own kernels and unpadded, for each row count."""
    layer, head = _one_layer(config), Linear(config.width, config.vocabulary, bias=False, device="meta")
    for linear in (*layer, head):
        for parameter in linear.to(dtype).to_empty(device=device).parameters():
            parameter.uniform_(-0.03, 0.03)
        tune(linear, None if linear is head else quantize)

    def seconds(linears: list[Linear], count: int) -> float:
        inputs = [torch.randn(count, linear.in_features, device=device).to(dtype) for linear in linears]
        return _best_seconds(lambda: [linear(x) for linear, x in zip(linears, inputs, strict=True)][-1])

    return [config.layers * seconds(layer, count) + seconds([head], count) for count in rows]


def _one_layer(config: TransformerConfig) -> list[Linear]:
    with torch.device("meta"):
        return [module for module in Layer(config).modules() if isinstance(module, Linear)]


def _best_seconds(work: Callable[[], Tensor]) -> float:
    times: list[float] = []
    while len(times) < 2 or (sum(times) < _PATIENCE_S and len(times) < _MOST_TRIES):
        start = time.perf_counter()
        work()[0, 0].item()  # waits for a GPU
        times.append(time.perf_counter() - start)
    return min(times)
