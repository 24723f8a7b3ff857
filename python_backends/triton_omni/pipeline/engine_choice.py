"""`--ar-engine auto`. It is settled outside the models, as the memory plan depends on it."""

import importlib.util
import logging

from triton_omni.api.errors import SetupError
from triton_omni.ar.trtllm.unsupported import OTHER_ENGINE, refuse_unsupported
from triton_omni.pipeline.memory.fitting import fit, fits
from triton_omni.pipeline.memory.memory_plan import MemoryPlan
from triton_omni.settings import Settings
from triton_omni.settings.planned import PlannedSettings

_log = logging.getLogger(__name__)


def choose_engine(asked: MemoryPlan) -> MemoryPlan:
    """As far as can be known before anything loads. The rest is for `fall_back`."""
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
    """After a start that failed: the settings to plan with next. Without any, raise the error."""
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
    # It cannot share weights, which costs more than any engine could win.
    theirs, ours = (fit(asked.changed(ar_engine=engine)) for engine in ("trtllm", "pytorch"))
    if theirs.settings.offload and not ours.settings.offload:
        return "TensorRT-LLM would leave no room for the image expert on the GPU"
    if theirs.longest_request < ours.longest_request:
        return f"TensorRT-LLM would leave room for requests of only {theirs.longest_request} tokens"
    return None


def _warn(reason: str) -> None:
    without_advice = reason.removesuffix(OTHER_ENGINE).removesuffix(" or ").rstrip(";, ")
    _log.warning("ar_engine auto takes pytorch, as %s", without_advice)
