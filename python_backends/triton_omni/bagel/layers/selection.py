"""Chooses a device's kernels at start. A fused kernel is used only if it agrees with its plain version."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from triton_omni.api.errors import SetupError
from triton_omni.bagel.layers.attention import gives_weights
from triton_omni.bagel.layers.cache import CachedAttention, PageTable
from triton_omni.bagel.layers.kernels import (
    KERNEL_NAMES,
    PLAIN,
    Format,
    Kernels,
    RMSNorm,
    RotaryEmbedding,
    on_device,
)
from triton_omni.bagel.linear import Linear, Product, Quantised, Rows, Unscaled
from triton_omni.bagel.linear.quantised import quantise
from triton_omni.bagel.linear.tuning import tune
from triton_omni.bagel.spec.config import BLOCK_TOKENS, TransformerConfig, blocks_for

# The relative errors allowed, by dtype. In 8 bits, the two versions round a few values differently.
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 0.01, torch.int8: 0.015, torch.float8_e4m3fn: 0.025}
_LENGTHS = (1, 70, 2100)  # the contexts: one token, a partial block, and several tiles in a split
_ROWS, _SPAN_TOKENS = len(_LENGTHS), 20

Results = Iterator[tuple[Rows, Format]]  # each with the format that it was asked for
_log = logging.getLogger(__name__)

_FUSED_BY_DEFAULT = ("cuda",)


@dataclass(frozen=True)
class Comparison:
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance  # a NaN fails


@dataclass(frozen=True)
class KernelCheck:
    """Compares a kernel with its plain version, in every form that a model calls. That also compiles it."""

    config: TransformerConfig
    device: torch.device
    dtype: torch.dtype
    into: Format
    sums: torch.dtype  # the dtype of a projection's unscaled result

    @property
    def names(self) -> list[str]:
        """The kernels worth checking here. The others would only call their plain versions."""
        queries = torch.empty(0, self.config.head_size, device=self.device, dtype=self.dtype)
        has_work = {"quantise": self.into is not None, "span_attention": gives_weights(queries)}
        return [name for name in KERNEL_NAMES if has_work.get(name, True)]

    @torch.no_grad()
    def compare(self, kernels: Kernels, name: str) -> Comparison:
        """Return the worst comparison among the kernel's results, relative to each one's tolerance."""
        pairs = zip(self.run(kernels, name), self.run(PLAIN, name), strict=True)
        comparisons = []
        with on_device(self.device):
            for (ours, into), (theirs, _) in pairs:
                found, expected = _numbers(ours, into), _numbers(theirs, into)
                error = float((found - expected).norm() / expected.norm())
                comparisons.append(Comparison(error, _TOLERANCES[into or self.dtype]))
        return max(comparisons, key=lambda each: (not each.passed, each.error / each.tolerance))

    def run(self, kernels: Kernels, name: str) -> Results:
        calls: Callable[[Kernels], Results] = getattr(_Calls(self), name)
        return calls(kernels)


def _numbers(rows: Rows, into: Format) -> Tensor:
    if into and isinstance(rows, Tensor):
        rows = quantise(rows, into)
    return rows.values.float() * rows.scales[:, None] if isinstance(rows, Quantised) else rows.float()


class _Calls:
    """Calls each kernel with random arguments. Every instance draws the same ones."""

    def __init__(self, check: KernelCheck) -> None:
        self._check, self._config = check, check.config
        self._generator = torch.Generator().manual_seed(0)

    def add_norm(self, kernels: Kernels) -> Results:
        width = self._config.width
        hidden, norm, update = self._normal(_ROWS, width), self._norm(width), self._product(width)
        for into in dict.fromkeys([None, self._check.into]):
            for added in None, update:
                summed, normed = kernels.add_norm(hidden, added, norm, into)
                yield from [(summed, None), (normed, into)]

    def rope_write(self, kernels: Kernels) -> Results:
        config, device = self._config, self._check.device
        qkv = self._product((config.heads + 2 * config.kv_heads) * config.head_size, bias=True)
        norms = self._norm(config.head_size), self._norm(config.head_size)
        cache = self._normal(*config.kv_shape(2 * _ROWS)[1:])
        attention = _WriteOnly([cache], torch.tensor([5, 0, 3], device=device))
        rotation = RotaryEmbedding(torch.tensor(_LENGTHS, device=device), config)
        yield kernels.rope_write(qkv, config.kv_heads, norms, rotation, attention, 0), None
        yield cache, None

    def swiglu(self, kernels: Kernels) -> Results:
        into = self._check.into
        yield kernels.swiglu(self._product(2 * self._config.mlp_width), into, False), into

    def quantise(self, kernels: Kernels) -> Results:
        into = self._check.into
        yield kernels.quantise(self._normal(_ROWS, self._config.heads * self._config.head_size), into), into

    def paged_attention(self, kernels: Kernels) -> Results:
        config, device, count = self._config, self._check.device, blocks_for(max(_LENGTHS))
        blocks = torch.stack([torch.randperm(count, generator=self._generator) for _ in _LENGTHS])
        pages = PageTable(blocks.to(device), torch.tensor(_LENGTHS, device=device))
        cache = self._normal(*config.kv_shape(count * BLOCK_TOKENS)[1:])
        queries = self._normal(_ROWS, config.heads, config.head_size)
        for row in kernels.paged_attention(queries, cache, pages):
            yield row, None  # one by one, as a large row would hide a small one's error

    def span_attention(self, kernels: Kernels) -> Results:
        config = self._config
        keys, values = self._normal(*config.kv_shape(sum(_LENGTHS))[1:])
        contexts = [(keys[:, -length:], values[:, -length:]) for length in _LENGTHS[1:]]
        queries = self._normal(len(contexts) * _SPAN_TOKENS, config.heads, config.head_size)
        for share in kernels.span_attention(queries, contexts).chunk(len(contexts)):
            yield share, None

    def _normal(self, *shape: int, dtype: torch.dtype | None = None, spread: float = 1) -> Tensor:
        numbers = spread * torch.randn(shape, generator=self._generator)
        return numbers.to(self._check.device, dtype or self._check.dtype)

    def _norm(self, size: int) -> RMSNorm:
        norm = RMSNorm(size, self._config.norm_eps)
        norm.weight = torch.nn.Parameter(self._normal(size), requires_grad=False)
        return norm

    def _product(self, width: int, bias: bool = False) -> Product:
        if self._check.into is None:
            return self._normal(_ROWS, width)
        return Unscaled(
            self._normal(_ROWS, width, dtype=self._check.sums, spread=1e4),
            self._normal(_ROWS, dtype=torch.float32, spread=1e-3).abs() + 1e-2,
            self._normal(width, dtype=torch.float32, spread=1e-3).abs() + 1e-2,
            self._normal(width) if bias else None,
            self._check.dtype,
        )


class _WriteOnly(CachedAttention):
    def attend(self, layer: int, queries: Tensor) -> Tensor:
        raise NotImplementedError


def choose_kernels(
    setting: str, config: TransformerConfig, device: torch.device, dtype: torch.dtype, quantize: str | None
) -> Kernels:
    """`setting` is auto, fused or plain."""
    if setting == "plain" or (setting == "auto" and device.type not in _FUSED_BY_DEFAULT):
        return PLAIN

    def give_up(reason: str, instead: str) -> None:
        if setting == "fused":
            raise SetupError(f"kernels is fused, but {reason}")
        _log.warning("%s; %s", reason, instead)

    try:
        from triton_omni.bagel.layers.fused import FUSED, interpreter
    except (ImportError, AttributeError) as error:  # an old wheel lacks some names
        give_up(f"the fused kernels need the triton wheel, 3.6 or later ({error})", "all run plain")
        return PLAIN
    if device.type != "cuda" and not interpreter.INTERPRETED:
        raise SetupError(f"kernels is fused, but {device} runs them only with TRITON_INTERPRET=1")

    kernels, check = FUSED, kernel_check(config, device, dtype, quantize)
    for name in check.names:
        if fault := _fault(check, FUSED, name):
            give_up(f"the fused kernel {name} {fault} on {device}", "its plain version replaces it")
            kernels = replace(kernels, **{name: getattr(PLAIN, name)})
    return PLAIN if all(map(kernels.is_plain, check.names)) else kernels


@torch.no_grad()
def kernel_check(
    config: TransformerConfig, device: torch.device, dtype: torch.dtype, quantize: str | None
) -> KernelCheck:
    """Make the check for a device. A small projection is run, as its 8-bit formats depend on the device."""
    if quantize is None:
        return KernelCheck(config, device, dtype, None, dtype)
    linear = Linear(64, 64, device="meta", dtype=dtype, bias=False)
    linear.weight = torch.nn.Parameter(ones := torch.ones(64, 64, device=device, dtype=dtype))
    tune(linear, quantize)
    product = linear.product(ones)
    assert isinstance(product, Unscaled)
    return KernelCheck(config, device, dtype, linear.input_format, product.values.dtype)


def _fault(check: KernelCheck, kernels: Kernels, name: str) -> str | None:
    try:
        comparison = check.compare(kernels, name)
    except Exception as error:  # compilers and drivers raise all kinds
        last_line = str(error).strip().rpartition("\n")[2]
        return f"failed with {type(error).__name__} ({last_line})"
    if comparison.passed:
        return None
    return f"is {comparison.error:.3g} from its plain version, where {comparison.tolerance:g} is allowed,"
