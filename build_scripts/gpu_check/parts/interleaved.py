"""Times an interleaved answer and the pauses between its parts, and checks that load does not change it."""

from collections.abc import Iterator
from functools import partial

from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.verdicts import same_bytes
from build_scripts.gpu_check.workload import Workload
from triton_omni.tools.bench import interleaving
from triton_omni.tools.bench.report import Measurement
from triton_omni.tools.bench.target import at_once


def compare(workload: Workload) -> Iterator[Row]:
    half, steps = workload.side // 2, workload.short_steps
    with workload.start() as pipeline:
        small = interleaving.Question.about(pipeline, workload.picture(half), steps)
        for measurement in interleaving.compare(small, repeats=1):
            yield _row(measurement, f"at {half}², {steps} steps")
        ask = partial(small.ask, return_latent=True)
        yield same_bytes("An interleaved answer, beside another and alone", at_once(ask, ask)[0], ask())

        # The pauses do not depend on the number of steps. The first answer only warms up the kernels.
        large = interleaving.Question.about(pipeline, workload.picture(workload.side), 2)
        large.ask()
        yield _row(interleaving.between_parts(large.ask()), f"at {workload.side}²")


def _row(measurement: Measurement, where: str) -> Row:
    note = f"{measurement.value:.4g} over {measurement.baseline:.4g} {measurement.unit}, {where}"
    return Row(measurement.name, measurement.ratio or 0.0, note=note)
