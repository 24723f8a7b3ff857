"""Measures the device's own speed without a server, as the baseline for the benchmarks."""

import statistics
from collections.abc import Callable
from functools import partial

import torch

from triton_omni.bagel.linear import Linear
from triton_omni.bagel.linear.tuning import native_kernels, tune
from triton_omni.bagel.model.transformer import Layer
from triton_omni.bagel.spec.config import TransformerConfig
from triton_omni.device.copies import DeviceEvent

_SUSTAINED_S, _MOST_READINGS, _QUEUED_CALLS = 2, 200, 20
_CPU_CHUNKS = (1, 3)  # a third of a picture's rows suits a CPU's caches and malloc better than all


@torch.no_grad()
def linear_rate(config: TransformerConfig, rows: int, device: torch.device, dtype: torch.dtype) -> float:
    """Return the best FLOPS of one matrix product in `dtype`, for a projection to the MLP's width.

    On a CPU it tries both plain and packed weights, and also fewer rows.
    """
    counts = [-(-rows // chunks) for chunks in _CPU_CHUNKS] if device.type == "cpu" else [rows]
    x, rates = torch.randn(rows, config.width, device=device).to(dtype), []
    for kind in native_kernels(device, dtype):
        linear = Linear(config.width, config.mlp_width, bias=False, device="meta")
        _fill(linear, device, dtype)
        kind.take_over(linear)
        for count in counts:
            best = min(_seconds_a_call(partial(linear.product, x[:count]), device))
            rates.append(2 * count * config.width * config.mlp_width / best)
    return max(rates)


def projection_flops(config: TransformerConfig) -> int:
    """Count the operations of the projections for one token in one expert."""
    return 2 * config.layers * sum(linear.weight.numel() for linear in _one_layer(config))


class Projections:
    """Times only the projections of a decoding step, with the server's kernels and without padding."""

    @torch.no_grad()
    def __init__(
        self, config: TransformerConfig, device: torch.device, dtype: torch.dtype, quantize: str | None
    ) -> None:
        self._layers, self._device, self._dtype = config.layers, device, dtype
        self._layer = _one_layer(config)
        self._head = Linear(config.width, config.vocabulary, bias=False, device="meta")
        for linear in (*self._layer, self._head):
            _fill(linear, device, dtype)
            tune(linear, None if linear is self._head else quantize)

    def seconds(self, rows: int) -> float:
        return self._layers * self._time(self._layer, rows) + self._time([self._head], rows)

    @torch.no_grad()
    def _time(self, linears: list[Linear], rows: int) -> float:
        device, dtype = self._device, self._dtype
        pairs = [(each, torch.randn(rows, each.in_features, device=device).to(dtype)) for each in linears]
        # This takes the median, as a long answer does not run only in a shared machine's best moments.
        return statistics.median_low(_seconds_a_call(lambda: [each(x) for each, x in pairs], device))


def _fill(linear: Linear, device: torch.device, dtype: torch.dtype) -> None:
    for parameter in linear.to(dtype).to_empty(device=device).parameters():
        parameter.uniform_(-0.03, 0.03)


def _one_layer(config: TransformerConfig) -> list[Linear]:
    with torch.device("meta"):
        return [module for module in Layer(config).modules() if isinstance(module, Linear)]


def _seconds_a_call(work: Callable[[], object], device: torch.device) -> list[float]:
    """Time `work` repeatedly for some seconds, and return the seconds per call of each reading.

    On a GPU, each reading times many calls that queue behind an untimed one. So it includes neither the first
    launch nor the last wait.
    """
    queued = device.type == "cuda"
    calls = _QUEUED_CALLS if queued else 1
    readings: list[float] = []
    while len(readings) < 2 or (calls * sum(readings) < _SUSTAINED_S and len(readings) < _MOST_READINGS):
        if queued:
            work()
        start = DeviceEvent(device)
        for _ in range(calls):
            work()
        readings.append(DeviceEvent(device).seconds_since(start) / calls)
    return readings
