"""The checks in order. One that fails stops only those that depend on it."""

from collections.abc import Iterator

import torch

from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.hub import locate
from triton_omni.bagel.loader import choose_device
from triton_omni.doctor import memory, system, trial
from triton_omni.doctor.findings import Finding, Verdict
from triton_omni.errors import RequestError, SetupError
from triton_omni.settings import Settings
from triton_omni.trt.running import find_plans


def examine(settings: Settings, *, requests: bool) -> Iterator[Finding]:
    yield from system.versions()
    yield from _guarded("tritonserver", system.tritonserver())
    yield from system.gpus()
    yield from _guarded("model", _examine_model(settings, requests))


def _examine_model(settings: Settings, requests: bool) -> Iterator[Finding]:
    checkpoint = Checkpoint(locate(settings.model, settings.revision))
    config = checkpoint.config
    yield Finding("model", f"{checkpoint.folder}, fingerprint {checkpoint.fingerprint}, in {settings.dtype}")
    ar = choose_device(settings.ar_device or settings.device)
    replicas = [choose_device(name) for name in settings.dit_devices]

    source_bytes = memory.kv_bytes(config, settings, memory.source_tokens(config))
    needs = [memory.ar_need(config, settings, ar)] if settings.runs("ar") else []
    needs += [memory.dit_need(config, settings, device) for device in replicas]
    findings = [
        *_guarded("/dev/shm", system.shared_memory(settings, source_bytes)),
        *memory.judge(needs, {need.device: system.free_memory(need.device) for need in needs}),
    ]
    for device in dict.fromkeys(replicas):
        findings += _guarded("TensorRT plans", _plans(checkpoint, settings, device))
    yield from findings

    obstacle = None if requests else "--no-requests was given"
    if requests and settings.spans_hosts:
        obstacle = "other hosts have a part in a request; start them all, and run health on the front"
    if any(finding.verdict is Verdict.BROKEN for finding in findings):
        obstacle = "first mend what is broken above"  # loading could exhaust the machine
    for engine in trial.ENGINES:
        if reason := obstacle or trial.why_unavailable(engine, settings, config, ar):
            yield Finding(f"engine {engine}", reason, Verdict.SKIPPED)
        else:
            yield from _guarded(f"engine {engine}", trial.try_engine(engine, settings, config))


def _plans(checkpoint: Checkpoint, settings: Settings, device: torch.device) -> Iterator[Finding]:
    """The server checks them as it starts."""
    if plans := find_plans(checkpoint, settings, device):
        yield Finding("TensorRT plans", f"found {', '.join(map(str, plans.values()))}")
    else:
        yield Finding("TensorRT plans", "none; the VAE and the ViT run in PyTorch", Verdict.SKIPPED)


def _guarded(subject: str, check: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from check
    except (SetupError, RequestError, OSError, RuntimeError) as error:  # CUDA's are RuntimeErrors
        yield Finding(subject, str(error), Verdict.BROKEN)
