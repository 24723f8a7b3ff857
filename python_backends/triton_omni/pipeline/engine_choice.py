"""Resolves `--ar-engine auto`. This happens before the models load, as the memory plan depends on it."""

import importlib.util
import logging

from triton_omni.api.errors import SetupError
from triton_omni.ar.trtllm.limits import OTHER_ENGINE, refuse_unsupported
from triton_omni.pipeline.memory.fitting import fit, fits
from triton_omni.pipeline.memory.memory_plan import MemoryPlan
from triton_omni.settings import Settings
from triton_omni.settings.planned import PlannedSettings

_log = logging.getLogger(__name__)


def choose_engine(asked: MemoryPlan) -> MemoryPlan:
    """Choose from what is known before anything loads. `fall_back` handles a start that fails."""
    if asked.settings.ar_engine != "auto":
        return asked
    other = asked.changed(ar_engine="pytorch")
    if not (asked.settings.runs("ar") or asked.settings.runs("coordinator")):
        return other
    if obstacle := _obstacle(asked):
        _warn(obstacle)
        return other
    return asked.changed(ar_engine="trtllm", fallback=other.settings)


def fall_back(settings: Settings, error: SetupError) -> Settings:
    """Return the settings to try after a failed start, or raise `error` if there are none."""
    if (fallback := PlannedSettings.of(settings).fallback) is None:
        raise error
    _warn(f"the start with TensorRT-LLM failed: {error}")
    return fallback


def _obstacle(asked: MemoryPlan) -> str | None:
    if not (asked.devices.ar and asked.settings.runs("coordinator")):
        return "a front and its AR server must agree; for TensorRT-LLM, give both --ar-engine trtllm"
    if importlib.util.find_spec("tensorrt_llm") is None:
        return "TensorRT-LLM is not installed"
    try:
        refuse_unsupported(asked.settings, asked.config.transformer, asked.devices.ar)
    except SetupError as error:
        return str(error)
    if not fits(asked, ar_engine="trtllm"):
        return "the model does not fit in memory with TensorRT-LLM"
    if not fits(asked, ar_engine="pytorch"):
        return None
    # TensorRT-LLM cannot share weights. If that forces offloading or shorter requests, PyTorch is better.
    theirs, ours = (fit(asked.changed(ar_engine=engine)) for engine in ("trtllm", "pytorch"))
    if theirs.settings.offload and not ours.settings.offload:
        return "TensorRT-LLM would leave no room for the image expert on the GPU"
    if theirs.longest_request < ours.longest_request:
        return f"TensorRT-LLM would leave room for requests of only {theirs.longest_request} tokens"
    return None


def _warn(reason: str) -> None:
    without_advice = reason.removesuffix(OTHER_ENGINE).removesuffix(" or ").rstrip(";, ")
    _log.warning("ar_engine auto takes pytorch, as %s", without_advice)
