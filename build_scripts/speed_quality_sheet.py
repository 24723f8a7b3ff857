"""Show what step_cache and int8 do to the demo model's pictures, and tabulate it against fewer steps.

An error is the relative L2 distance of the final latent from the exact path's. It is taken in float32, as
bfloat16's own rounding would hide most of it.
"""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import click
import numpy as np

from triton_omni import Pipeline
from triton_omni.api.result import Result
from triton_omni.cli import run
from triton_omni.dit.guidance import branches_at, schedule
from triton_omni.dit.step_cache import computed_steps
from triton_omni.jobs.messages import Guidance
from triton_omni.tools.demo.scoring import Trial, make_trials
from triton_omni.tools.demo.shapes import Figure, draw
from triton_omni.tools.demo.sheet import Panel, contact_sheet

_SHEET = Path(__file__).resolve().parents[1] / "docs" / "images" / "step-cache.png"
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
_SHOWN = (
    Trial("a blue triangle", {"seed": 1}),
    Trial("make it green", {"seed": 2}, draw(Figure("red", "circle", 26, 36, 34))),
    Trial("turn it yellow", {"seed": 3}, draw(Figure("blue", "square", 38, 28, 28))),
)


def _generate(pipeline: Pipeline, trial: Trial, **inputs: Any) -> Result:
    return trial.run(partial(pipeline.generate, return_latent=True, **inputs))


def _passes(result: Result, **changes: object) -> int:
    """Count the transformer's passes. With default guidance, no two branches of a step are the same."""
    request = {**result.info["request"], **changes}
    scales = request["cfg_text_scale"], request["cfg_img_scale"]
    guidance = Guidance(*scales, request["cfg_interval"], request["cfg_renorm_type"], 0)
    times = schedule(request["num_inference_steps"], request["timestep_shift"])[:-1]
    branches = [branches_at(time, guidance) for time in times]
    computed = computed_steps(len(branches), branches.__getitem__, request["step_cache"])
    return sum(len(branches[step]) for step in computed)


def _error(result: Result, exact: Result) -> float:
    return float(np.linalg.norm(result.latent - exact.latent) / np.linalg.norm(exact.latent))


def _panels(plain: Pipeline, int8: Pipeline, trial: Trial) -> list[Panel]:
    results = {
        "Exact": (exact := _generate(plain, trial)),
        **{f"step_cache {x:g}": _generate(plain, trial, step_cache=x) for x in _STRENGTHS},
        "int8": _generate(int8, trial),
        "int8, step_cache 0.5": _generate(int8, trial, step_cache=0.5),
    }
    panels = []
    for title, result in results.items():
        assert result.image is not None
        label = f"{_passes(result)} passes, error {_error(result, exact):.3f}"
        panels.append(Panel(title, trial.text, result.image, label, trial.source))
    return panels


def _table_rows(pipeline: Pipeline, skill: str, trials: Sequence[Trial]) -> Iterator[str]:
    exact = [_generate(pipeline, trial) for trial in trials]
    for strength in _STRENGTHS:
        cached = [_generate(pipeline, trial, step_cache=strength) for trial in trials]
        passes = _passes(cached[0])
        steps = next(n for n in range(2, 51) if _passes(exact[0], num_inference_steps=n) >= passes)
        fewer = [_generate(pipeline, trial, num_inference_steps=steps) for trial in trials]
        cost = f"{passes} of {_passes(exact[0])}"
        yield f"| {skill} | {strength:g} | {cost} | {_spread(cached, exact)} | {_spread(fewer, exact)} |"


def _spread(results: Sequence[Result], exact: Sequence[Result]) -> str:
    errors = list(map(_error, results, exact))
    return f"{median(errors):.3f} ({max(errors):.2f})"


@click.command(help=__doc__)
@click.option("--out", type=Path, default=_SHEET, metavar="FILE", help="Default: the manual's picture.")
@click.option("--trials", type=click.IntRange(0), default=20, show_default=True, help="For each table row.")
def main(out: Path, trials: int) -> None:
    logging.disable(logging.INFO)  # Each of hundreds of requests would log a line.
    with Pipeline(dtype="float32") as plain, Pipeline(dtype="float32", quantize="int8") as int8:
        contact_sheet([_panels(plain, int8, trial) for trial in _SHOWN]).save(out, optimize=True)
        if trials:
            click.echo(
                "| Request | `step_cache` | Passes | Median error (worst) | With fewer steps instead |"
            )
            click.echo("|---|---|---|---|---|")
            for skill in "draw", "edit":
                click.echo("\n".join(_table_rows(plain, skill, make_trials(skill, trials))))


if __name__ == "__main__":
    run(main)
