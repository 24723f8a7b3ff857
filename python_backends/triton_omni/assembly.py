"""Builds the stages from settings: each for a process of its own, or both for one."""

import logging
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import torch
from safetensors.torch import load as load_tensors
from safetensors.torch import save as save_tensors

from triton_omni.ar.pytorch.engine import PyTorchEngine
from triton_omni.ar.trtllm.start import start_engine
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.layers.kernels import Kernels
from triton_omni.bagel.layers.selection import choose_kernels
from triton_omni.bagel.loader import choose_device, load
from triton_omni.bagel.models import ImageModel, TextModel
from triton_omni.dit.stage import DitStage, resident_tokens
from triton_omni.errors import RequestError
from triton_omni.export.cache import cached_text_model
from triton_omni.jobs import TextJob, Worker
from triton_omni.kv.store import Store
from triton_omni.kv.tensors import SpanStore
from triton_omni.metrics import Metrics
from triton_omni.self_check import verdict
from triton_omni.self_check.meeting import Meeting
from triton_omni.self_check.probe import Findings, Probe, ask_engine, ask_expert
from triton_omni.self_check.uncounted import PausableMetrics
from triton_omni.settings import Settings
from triton_omni.trt.running import find_plans, use_plans

_log = logging.getLogger(__name__)


class Assembly:
    def __init__(self, checkpoint: Checkpoint, store: Store, settings: Settings, metrics: Metrics) -> None:
        self._checkpoint, self._settings, self._metrics = checkpoint, settings, metrics
        self._dtype: torch.dtype = getattr(torch, settings.dtype)
        config = checkpoint.config.transformer
        self._copies = PausableMetrics(metrics)
        weights = "+".join(filter(None, [checkpoint.fingerprint, settings.quantize]))
        self._spans = SpanStore(store, config, self._dtype, weights, self._copies)
        self._image_model: ImageModel | None = None
        self._text_model: TextModel | None = None
        self._half: tuple[Literal["engine", "expert"], Findings] | None = None

    def ar(self) -> Worker[TextJob]:
        device = choose_device(self._settings.ar_device or self._settings.device)
        if self._settings.ar_engine == "trtllm":
            export = partial(cached_text_model, self._checkpoint, self._settings.dtype)
            config = self._checkpoint.config.transformer
            return start_engine(export, config, device, self._spans, self._settings, self._metrics)
        quantize, kernels = self._settings.quantize, self._kernels_on(device)
        self._text_model = load(TextModel, self._checkpoint, device, self._dtype, quantize, kernels=kernels)
        return PyTorchEngine(self._text_model, self._spans, self._settings, self._metrics)

    def dit(self, replica: int = 0) -> DitStage:
        """After `ar`, on the same device, the text expert is shared and not loaded again."""
        device, text = choose_device(self._settings.dit_devices[replica]), self._text_model
        shared = text.text_expert if text and text.embed_tokens.weight.device == device else None
        if device.type == "cuda" and self._dtype == torch.float32:
            torch.backends.cudnn.allow_tf32 = False  # or the VAE's convolutions would keep only 10 bits
        plans = find_plans(self._checkpoint, self._settings, device)
        quantize, kernels = self._settings.quantize, shared.kernels if shared else self._kernels_on(device)
        model = load(ImageModel, self._checkpoint, device, self._dtype, quantize, shared, kernels)
        self._image_model = model
        use_plans(model, plans, self._checkpoint.fingerprint, self._settings.dtype)
        return DitStage(model, self._spans, self._metrics, resident_tokens(self._settings))

    def _kernels_on(self, device: torch.device) -> Kernels:
        settings, config = self._settings, self._checkpoint.config.transformer
        return choose_kernels(settings.kernels, config, device, self._dtype, settings.quantize)

    def check_ar(self, engine: Worker[TextJob], folder: Path) -> None:
        """The AR stage's half of the self-check. Whichever half comes second to `folder` judges both."""
        if not self._settings.self_check:
            return
        try:
            with self._copies.paused():
                findings = ask_engine(self._probe, engine, self._spans)
        except RequestError as error:
            raise verdict.failure(error.detail, self._settings) from None
        self._meet("engine", findings, folder)

    def check_dit(self, folder: Path) -> None:
        """The other half, after `dit`."""
        assert self._image_model is not None
        if self._settings.self_check:
            self._meet("expert", ask_expert(self._probe, self._image_model, self._checkpoint), folder)

    def findings(self) -> tuple[str, bytes]:
        """The subject and the tensors of this stage's half, for a stage in another server to `compare`."""
        if self._half is None:
            return "", b""
        return self._subject, save_tensors({name: x.contiguous() for name, x in self._half[1].items()})

    def compare(self, subject: str, tensors: bytes, ar_engine: str) -> float | None:
        """Judge the other stage's half and ours. Return the error, or None if they cannot be compared."""
        if self._half is None or subject != self._subject:
            return None
        (side, ours), theirs = self._half, load_tensors(tensors)
        engine, expert = (ours, theirs) if side == "engine" else (theirs, ours)
        return verdict.judge(engine, expert, self._settings.model_copy(update={"ar_engine": ar_engine}))

    @property
    def _subject(self) -> str:
        return f"{self._checkpoint.fingerprint}-{self._settings.dtype}-{len(self._probe.opening)}"

    @cached_property
    def _probe(self) -> Probe:
        return Probe.of(self._checkpoint, self._settings)

    def _meet(self, side: Literal["engine", "expert"], findings: Findings, folder: Path) -> None:
        self._half = side, findings
        if not (self._settings.runs("ar") and self._settings.runs("dit")):
            return  # the coordinator carries the findings to the other host
        meeting = Meeting(folder, self._subject)
        if both := meeting.attend(side, findings):
            error = verdict.judge(*both, self._settings)
            meeting.adjourn()
            _log.info("the %s AR engine passed its self-check, within %.2g", self._settings.ar_engine, error)
