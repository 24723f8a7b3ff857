"""Workarounds that make Triton's CPU interpreter give the same results as a GPU."""

import threading
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_one_launch = threading.Lock()


def thread_safe(launch: Callable[..., Any]) -> Callable[..., Any]:
    """Allow one launch at a time in the interpreter, which keeps its state in globals."""

    def alone(*arguments: object) -> Any:
        with _one_launch:
            return launch(*arguments)

    return alone if INTERPRETED else launch


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round float32 to the nearest even. The interpreter would truncate to bfloat16."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        x = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
    return x.to(dtype)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Multiply in full precision, into float32. The interpreter cannot multiply bfloat16."""
    if INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, input_precision="ieee")
