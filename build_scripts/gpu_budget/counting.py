"""Counts what is queued on a device. An operator counts as one launch, though a few take several."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import JITFunction

_WITHOUT_LAUNCH = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "_unsafe_view",
    "lift_fresh",
    "device",
}
_PRODUCTS = {"mm", "addmm", "bmm", "_scaled_mm", "_int_mm"}
_GATHERS, _SCATTERS = {"index_select", "index", "embedding"}, {"index_put_", "index_copy_"}
_COPIES = _GATHERS | _SCATTERS | {"_to_copy", "copy_", "clone", "cat", "stack", "constant_pad_nd"}
_READ_BACK = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero"}


@dataclass
class Counts:
    launches: int = 0
    elementwise_bytes: int = 0  # This is the traffic of all kernels but matrix products and attention.
    all_bytes: int = 0
    kv_copied_bytes: int = 0  # read from the cache and written elsewhere
    syncs: int = 0
    # Each kernel's name, with its arguments' sizes. Copies are left out, as they cannot round.
    shapes: set[tuple[object, ...]] = field(default_factory=set)

    def launch(self, name: str, arguments: Sequence[Tensor], moved: int, *, elementwise: bool) -> None:
        self.launches += 1
        if name not in _COPIES:
            self.shapes.add((name, *((*x.shape, x.dtype) for x in arguments)))
        self.all_bytes += moved
        self.elementwise_bytes += moved * elementwise


@contextmanager
def counting(cache: Tensor) -> Iterator[Counts]:
    """Fused kernels are counted and not run. A graph's replay is one launch."""
    counts = Counts()

    def launch(kernel: Any, *arguments: object, **options: object) -> None:
        named = dict(zip(kernel.arg_names, arguments, strict=True))
        named.pop("cache", None)
        tensors, name = [x for x in named.values() if isinstance(x, Tensor)], kernel.fn.__name__
        moved = _bytes(tensors)
        if isinstance(written := named.get("written"), Tensor):
            moved += len(written) * _bytes([cache[0, :, :, 0]])
        # A row's length is data, so paged attention's reads of the cache are not counted.
        counts.launch(name, tensors, moved, elementwise=name != "_attend_split")

    with (
        mock.patch.object(JITFunction, "run", launch),
        mock.patch.object(torch.cuda, "CUDAGraph", _Graph),
        mock.patch.object(_Graph, "counts", counts),
        _Operators(counts, cache),
    ):
        yield counts


class _Graph:
    counts = Counts()

    def capture_begin(self, *arguments: object, **options: object) -> None:
        pass

    def capture_end(self) -> None:
        pass

    def replay(self) -> None:
        self.counts.launches += 1


class _Operators(TorchDispatchMode):
    def __init__(self, counts: Counts, cache: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counts, self._cache = counts, cache.untyped_storage()._cdata

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name, options = operator.overloadpacket.__name__, options or {}
        if name in _WITHOUT_LAUNCH or operator.is_view:
            return operator(*arguments, **options)
        inputs = _tensors((arguments, options))
        if name in _READ_BACK and inputs[0].is_cuda:
            self._counts.syncs += 1
            return 1  # A fake tensor has no value to return.
        result = operator(*arguments, **options)
        outputs = _tensors(result)[:1]
        if not any(x.is_cuda for x in inputs + outputs):
            return result
        crosses = name in ("_to_copy", "copy_") and not all(x.is_cuda for x in inputs + outputs)
        self._counts.syncs += crosses and not (options.get("non_blocking") or arguments[2:] == (True,))

        if name in _GATHERS or name in _SCATTERS:
            moved = 2 * _bytes(outputs if name in _GATHERS else inputs[-1:])
        else:
            moved = _bytes(inputs if name == "copy_" else inputs + outputs)
        elementwise = name not in _PRODUCTS and "attention" not in name
        self._counts.launch(name, inputs, moved, elementwise=elementwise)
        if elementwise and self._in_cache(inputs) and not self._in_cache(outputs):
            self._counts.kv_copied_bytes += moved
        return result

    def _in_cache(self, tensors: Sequence[Tensor]) -> bool:
        return any(x.untyped_storage()._cdata == self._cache for x in tensors)


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _bytes(tensors: Sequence[Tensor]) -> int:
    """Return the bytes that a kernel reads. A broadcast dimension is read only once."""
    return sum(
        x.itemsize * math.prod(size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in tensors
    )
