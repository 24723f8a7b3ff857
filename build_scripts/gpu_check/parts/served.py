"""Compares `triton-omni serve` over gRPC with `Pipeline`, both in two processes and with shared weights."""

import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from PIL import Image

from build_scripts.gpu_check import timings
from build_scripts.gpu_check.random_folder import random_folder
from build_scripts.gpu_check.report import Row, against
from build_scripts.gpu_check.server import serve
from build_scripts.gpu_check.verdicts import check, same_bytes
from build_scripts.gpu_check.workload import Model, Workload
from triton_omni import RequestError, Result, SetupError

_SERVERS = {"Two processes": "--no-share-weights", "Shared weights": "--share-weights"}
_LOADED = 'kv_transfer_bytes_total{direction="load"}'


@dataclass
class _Run:
    """One way to run the model. Each gets the same prompts."""

    label: str
    workload: Workload
    source: Image.Image
    results: dict[str, Result] = field(default_factory=dict)
    figures: dict[str, Row] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.workload = self.workload.with_first_prompts()

    def answer(self, model: Model) -> Row:
        """Send the requests whose bytes are compared."""
        workload, side = self.workload, self.workload.side // 2
        self.results["a picture"] = workload.draw(model, side, 3, return_latent=True)
        self.results["an edit with think"] = workload.draw(
            model, side, 3, images=[self.source], think=True, max_tokens=8, return_latent=True
        )
        self.results["an answer"] = workload.ask(model, images=[self.source], max_tokens=32)
        kernels = self.results["a picture"].info["fingerprint"]["kernels"]
        return check(f"{self.label}: kernels", kernels, kernels == ("fused" if workload.on_gpu else "plain"))

    def measure(self, model: Model) -> Iterator[Row]:
        workload, targets = self.workload, timings.targets_for(self.workload, None)
        kinds = "small draw", "small edit", "large edit"
        yield from self._noted(timings.pictures(workload, model, kinds, targets))
        yield from self._noted(timings.questions(workload, model, targets))

    def _noted(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            if row.name.startswith(" "):
                yield row
            else:
                self.figures[row.name] = row
                yield replace(row, name=f"{self.label}: {row.name}")


def measure(workload: Workload) -> Iterator[Row]:
    """The servers come first, so that this process holds nothing on the device while they plan its memory."""
    source, began = workload.picture(workload.side // 2), time.perf_counter()
    runs = [_Run(label, workload, source) for label in _SERVERS]
    with random_folder(workload.config, workload.device) as folder:
        yield Row("Writing the random weights", time.perf_counter() - began, "s")
        for run in runs:
            try:
                yield from _through_a_server(run, folder)
            except (SetupError, RequestError, ConnectionError) as error:  # The other server may still work.
                yield Row(run.label, "", status="FAILED", note=str(error))
    direct = _Run("Pipeline", workload, source)
    with workload.start() as pipeline:
        yield direct.answer(pipeline)
        yield from direct.measure(pipeline)
    for run in runs:
        yield from _compare(run, direct, timings.targets_for(workload, None).get("served over Pipeline"))


def _through_a_server(run: _Run, folder: Path) -> Iterator[Row]:
    workload, began = run.workload, time.perf_counter()
    flags = f"--model={folder}", f"--device={workload.device}", f"--kv-cache-tokens={workload.pool_tokens}"
    with serve(*flags, "--no-offload", _SERVERS[run.label]) as server:
        yield Row(f"{run.label}: start", time.perf_counter() - began, "s")
        yield run.answer(server.client)
        loaded, shares = server.metric(_LOADED), _SERVERS[run.label] == "--share-weights"
        note = "for a picture, an edit with think and a question"
        yield check(f"{run.label}: {_LOADED}", loaded, bool(loaded) != shares, note)
        yield from run.measure(server.client)
        yield Row(f"{run.label}: KV that the timed requests loaded", server.metric(_LOADED) - loaded, "bytes")


def _compare(served: _Run, direct: _Run, target: float | None) -> Iterator[Row]:
    for name, result in served.results.items():
        yield same_bytes(f"{served.label} and Pipeline: {name}", result, direct.results[name])
    for name, row in served.figures.items():
        ours, theirs = row.value, direct.figures[name].value
        if not isinstance(ours, str) and not isinstance(theirs, str):  # A skipped measurement has no number.
            ratio = ours / theirs if row.unit == "s" else theirs / ours
            yield against(f"{served.label} over Pipeline, in time: {name}", ratio, "", target)
