"""How much work a picture is, and how long such work has taken."""

import math
import statistics
from collections import defaultdict, deque
from typing import NamedTuple

_MOST_SKIPPED = 5  # steps between two computed ones, at a `step_cache` of 1
_FEWEST_COMPUTED = 4
_PASS_TOKENS = 128  # a pass of few patches still reads every weight
_CONTEXT_BUCKET = 1024
_SAMPLES = 5


def computed_gaps(steps: int, step_cache: float) -> int:
    """Count the intervals between the steps that run the transformer."""
    last = steps - 1
    return max(math.ceil(last / (1 + _MOST_SKIPPED * step_cache)), min(last, _FEWEST_COMPUTED - 1), 1)


class Work(NamedTuple):
    patches: int
    context: int  # in tokens
    steps: int
    passes: float  # through the transformer, each branch counting as one

    @property
    def size(self) -> float:
        """A number by which pictures can be compared before any has been timed."""
        return self.passes * (self.patches + _PASS_TOKENS)


def count_passes(
    steps: int, shift: float, step_cache: float, guided: tuple[float, float], branches: int
) -> float:
    """Estimate a picture's passes. All `branches` run during the `guided` times, and one otherwise."""
    low, high = (time / (shift - (shift - 1) * time) for time in guided)  # before the shift
    return min(steps, computed_gaps(steps, step_cache) + 1) * (1 + (high - low) * (branches - 1))


class StepCosts:
    def __init__(self) -> None:
        self._samples: dict[tuple[int, int], deque[tuple[float, float]]] = defaultdict(
            lambda: deque(maxlen=_SAMPLES)
        )

    def record(self, work: Work, denoising_s: float, other_s: float) -> None:
        self._samples[_shape(work)].append((denoising_s / work.passes, other_s))

    def seconds(self, work: Work) -> float:
        """Estimate from the nearest smaller shape that was measured, so as to err low. With none, give 0."""
        patches, context = _shape(work)
        smaller = [shape for shape in self._samples if shape[0] <= patches and shape[1] <= context]
        if not smaller:
            return 0.0
        a_pass, other = map(statistics.median_low, zip(*self._samples[max(smaller)], strict=True))
        return float(a_pass * work.passes + other)


def _shape(work: Work) -> tuple[int, int]:
    return work.patches, work.context // _CONTEXT_BUCKET
