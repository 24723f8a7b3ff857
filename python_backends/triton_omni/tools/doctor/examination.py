"""Runs the checks in order. A failed check skips only those that depend on it."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from triton_omni.api.errors import RequestError, SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.bagel.loading.loader import check_weights, choose_device
from triton_omni.export.tensorrt.running import find_tensorrt_plans
from triton_omni.pipeline.engine_choice import choose_engine
from triton_omni.pipeline.memory.devices import Devices
from triton_omni.pipeline.memory.fitting import fits, precheck
from triton_omni.pipeline.memory.memory_plan import as_asked
from triton_omni.pipeline.memory.needs import source_tokens
from triton_omni.settings import Settings
from triton_omni.tools.bench.models import BAGEL_7B
from triton_omni.tools.doctor import live_checks, memory, system
from triton_omni.tools.doctor.findings import Finding, Verdict


def examine(settings: Settings, *, requests: bool) -> Iterator[Finding]:
    yield from system.versions()
    yield from _guarded("tritonserver", system.tritonserver())
    for finding in _guarded("GPUs", system.gpus(settings)):
        if finding.verdict is Verdict.BROKEN and _is_for_another_machine(settings):
            finding = replace(finding, verdict=Verdict.WARNING)
        yield finding
        if finding.verdict is Verdict.BROKEN:
            return
    yield from _guarded("model", _examine_model(settings, requests))
    if not _is_for_another_machine(settings):
        yield from live_checks.try_groups(settings, requests=requests)


def _is_for_another_machine(settings: Settings) -> bool:
    if not settings.device_memory or torch.cuda.is_available():
        return False
    return set(Devices.of_size(settings).memory) != {"cpu"}


def _examine_model(settings: Settings, requests: bool) -> Iterator[Finding]:
    # With device_memory, a stage without a device is planned for a GPU, even if this machine has none.
    devices = Devices.of_size(settings) if settings.device_memory else None
    checkpoint = open_checkpoint(settings, precheck(settings, devices))
    check_weights(checkpoint, settings)
    config = checkpoint.config
    yield Finding("model", f"{checkpoint.path}, fingerprint {checkpoint.fingerprint}, in {settings.dtype}")
    asked = as_asked(settings, checkpoint, devices)
    yield from (planned := list(memory.examine_memory_plan(choose_engine(asked))))
    if devices and settings.model is None:  # so that nobody downloads 29 GB to learn that they do not fit
        yield memory.summarise("BAGEL-7B's plan", choose_engine(replace(asked, config=BAGEL_7B)))
    if _is_for_another_machine(settings):
        yield Finding("engines", "the plan is for a GPU, and this machine has none", Verdict.SKIPPED)
        return
    ar = choose_device(settings.ar_device or settings.device)
    replicas = [choose_device(name) for name in settings.dit_devices]

    source_bytes = config.transformer.kv_bytes(source_tokens(config), settings.value_bytes)
    findings = list(_guarded("/dev/shm", system.shared_memory(settings, source_bytes)))
    for device in dict.fromkeys(replicas):
        findings += _guarded("TensorRT plans", _tensorrt_plans(checkpoint, settings, device))
    yield from findings

    obstacle = None if requests else "--no-requests was given"
    if requests and settings.spans_hosts:
        obstacle = "other hosts have a part in a request; start them all, and run health on the front"
    if any(finding.verdict is Verdict.BROKEN for finding in planned + findings):
        obstacle = "first mend what is broken above"  # loading could exhaust the machine
    for engine in live_checks.ENGINES:
        if reason := obstacle or live_checks.why_unavailable(engine, settings, config, ar):
            yield Finding(f"engine {engine}", reason, Verdict.SKIPPED)
        elif not fits(asked, ar_engine=engine):
            yield Finding(f"engine {engine}", "the model does not fit with it", Verdict.SKIPPED)
        else:
            yield from _guarded(f"engine {engine}", live_checks.try_engine(engine, settings, config))


def _tensorrt_plans(checkpoint: Checkpoint, settings: Settings, device: torch.device) -> Iterator[Finding]:
    """List the TensorRT plans. The server checks them when it starts."""
    if plans := find_tensorrt_plans(checkpoint, settings, device):
        yield Finding("TensorRT plans", f"found {', '.join(map(str, plans.values()))}")
    else:
        yield Finding("TensorRT plans", "none; the VAE and the ViT run in PyTorch", Verdict.SKIPPED)


def _guarded(subject: str, check: Iterator[Finding]) -> Iterator[Finding]:
    try:
        yield from check
    except (SetupError, RequestError, OSError, RuntimeError) as error:  # CUDA's are RuntimeErrors
        yield Finding(subject, str(error), Verdict.BROKEN)
