"""Checks that previews show the picture as it forms and do not change it, and measures their cost."""

import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.verdicts import check, nearer, same_bytes
from build_scripts.gpu_check.workload import Workload
from triton_omni import Result, Update

_STEPS, _PREVIEWS = 13, 3


class _Drawn(NamedTuple):
    result: Result
    previews: list[Update]
    seconds: float


def compare(workload: Workload) -> Iterator[Row]:
    side, text = workload.side, workload.prompt()
    with workload.start() as pipeline:

        def draw(steps: int, previews: int) -> _Drawn:
            updates, began = list[Update](), time.perf_counter()
            inputs = {"previews": previews, "on_update": updates.append, "return_latent": True}
            result = workload.draw(pipeline, side, steps, text, **inputs)
            shown = [update for update in updates if update.event == "preview"]
            return _Drawn(result, shown, time.perf_counter() - began)

        one_step, two_steps = draw(2, 0), draw(3, 1)
        plain, watched = draw(_STEPS, 0), draw(_STEPS, _PREVIEWS)

    different = len({preview.image_bytes for preview in watched.previews})
    yield check(f"Different previews, of {_PREVIEWS} asked for", different, different == _PREVIEWS)
    yield same_bytes("A picture, with previews and without", watched.result, plain.result)
    # A preview is the picture that one last step would give.
    images = [shown.image for shown in two_steps.previews] + [one_step.result.image, two_steps.result.image]
    preview, expected, final = (np.asarray(image, np.float32) for image in images)
    name = "A preview, from its expected picture, as a share of the final one's"
    yield nearer(name, preview, expected, than=final)
    note = f"{watched.seconds / plain.seconds:.2f} times the {plain.seconds:.3g} s without"
    yield Row(f"Draw {side}², {_STEPS} steps, with {_PREVIEWS} previews", watched.seconds, "s", note=note)
