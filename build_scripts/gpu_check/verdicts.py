"""Rows that fail their part when a result is wrong."""

import numpy as np
from numpy.typing import NDArray

from build_scripts.gpu_check.report import Row
from triton_omni import Result

_ROUNDING_SHARE = 0.2


def check(name: str, value: float | str, passed: bool, note: str = "") -> Row:
    return Row(name, value, "", "ok" if passed else "FAILED", note)


def same_bytes(name: str, found: Result, expected: Result) -> Row:
    same = {
        "text": found.text == expected.text,
        "latent": np.array_equal(found.latent, expected.latent),  # NaN differs from itself
        "picture": found.image_bytes == expected.image_bytes,
        "trajectory": (found.trajectory is None) == (expected.trajectory is None)
        and all(map(np.array_equal, found.trajectory or (), expected.trajectory or ())),
    }
    differing = ", ".join(part for part in same if not same[part])
    return check(name, f"differs in {differing}" if differing else "same bytes", not differing)


def nearer(
    name: str, found: NDArray[np.float32], expected: NDArray[np.float32], *, than: NDArray[np.float32]
) -> Row:
    """Check a result that may differ by rounding. The distance of `than`, a faulty result, sets the scale."""
    share = float(np.linalg.norm(found - expected) / np.linalg.norm(than - expected))
    return check(name, share, share <= _ROUNDING_SHARE, f"limit {_ROUNDING_SHARE:g}")
