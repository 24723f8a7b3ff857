"""Runs each stage's half of the self-check, and compares the halves once both are known."""

import logging
from functools import cached_property
from pathlib import Path
from typing import Literal

from safetensors.torch import load, save

from triton_omni.api.errors import RequestError
from triton_omni.jobs.messages import TextJob, Worker
from triton_omni.pipeline.self_check import verdict
from triton_omni.pipeline.self_check.probe import Findings, Probe, ask_engine, ask_expert
from triton_omni.pipeline.stage_factory import StageFactory
from triton_omni.runtime.files import write_atomically

_log = logging.getLogger(__name__)

Side = Literal["engine", "expert"]


class SelfCheck:
    def __init__(self, factory: StageFactory, folder: Path) -> None:
        """Each stage leaves its findings in `folder`, and the one that finishes second compares them."""
        self._factory, self._settings, self._folder = factory, factory.settings, folder
        self._side: Side = "engine"
        self.subject, self.findings = "", b""  # this stage's half, which another server can `compare`

    def check_ar(self, engine: Worker[TextJob]) -> None:
        if self._settings.self_check:
            try:
                with self._factory.spans.uncounted():
                    self._report("engine", ask_engine(self._probe, engine, self._factory.spans))
            except RequestError as error:
                raise verdict.failure(error.detail, self._settings) from None

    def check_dit(self) -> None:
        model = self._factory.image_model
        assert model is not None
        if self._settings.self_check:
            self._report("expert", ask_expert(self._probe, model, self._factory.checkpoint))

    def compare(self, subject: str, findings: bytes, ar_engine: str) -> float | None:
        """Compare another server's half with ours. Return the error, or None if they are not comparable."""
        if not self.findings or subject != self.subject:
            return None
        ours, theirs = load(self.findings), load(findings)
        engine, expert = (ours, theirs) if self._side == "engine" else (theirs, ours)
        return verdict.judge(engine, expert, self._settings.model_copy(update={"ar_engine": ar_engine}))

    @cached_property
    def _probe(self) -> Probe:
        return Probe.of(self._factory.checkpoint, self._settings)

    def _report(self, side: Side, findings: Findings) -> None:
        self.subject = f"{self._factory.spans.model.replace('/', '-')}-{len(self._probe.opening)}"
        self._side, self.findings = side, save({name: x.contiguous() for name, x in findings.items()})
        if not (self._settings.runs("ar") and self._settings.runs("dit")):
            return  # the coordinator carries the findings to the other host
        # Triton may load its models one at a time, so neither stage waits. Each leaves its findings and only
        # then looks for the other's, so the later one always finds both.
        for earlier in set(self._folder.glob(f"self-check-*-{side}")) - {self._file(side)}:
            earlier.unlink(missing_ok=True)  # they are from weights that this stage no longer holds
        write_atomically(self._file(side), self.findings)
        try:
            engine, expert = load(self._file("engine").read_bytes()), load(self._file("expert").read_bytes())
        except FileNotFoundError:
            return
        error = verdict.judge(engine, expert, self._settings)
        self._file("engine").unlink(missing_ok=True)  # the expert's file stays, for a reloaded engine
        _log.info("the %s AR engine passed its self-check, within %.2g", self._settings.ar_engine, error)

    def _file(self, side: Side) -> Path:
        """The name includes the subject, as a model may be loaded again with other settings."""
        return self._folder / f"self-check-{self.subject}-{side}"
