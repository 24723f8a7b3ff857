"""From settings to a running engine, or to one line that says why there is none."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch

from triton_omni.ar.trtllm.engine import TrtllmEngine
from triton_omni.ar.trtllm.limits import OTHER_ENGINE, Limits, check_pool, refuse_unsupported
from triton_omni.ar.trtllm.run import Services
from triton_omni.bagel.config import TransformerConfig
from triton_omni.errors import SetupError
from triton_omni.kv.tensors import SpanStore
from triton_omni.metrics import Metrics
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)


def start_engine(
    export: Callable[[], Path],
    config: TransformerConfig,
    device: torch.device,
    spans: SpanStore,
    settings: Settings,
    metrics: Metrics,
) -> TrtllmEngine:
    """`export` gives the Qwen3 folder. It can take minutes, so it is called only if all else is in order."""
    refuse_unsupported(settings, config, device)
    try:
        from triton_omni.ar.trtllm.library import Library
    except Exception as error:  # without a driver or MPI, the library raises more than ImportError
        raise SetupError(
            f"ar_engine trtllm needs TensorRT-LLM 1.2, which cannot be imported ({_summary(error)}); "
            f"run the GPU image, or {OTHER_ENGINE}"
        ) from None

    folder, limits = export(), Limits.of(settings, config)
    try:
        with ExitStack() as cleanup:
            library = Library(folder, config, settings.dtype, limits)
            cleanup.callback(library.close)
            check_pool(library.pool, settings, limits, device)
            cleanup.pop_all()
    except Exception as error:
        raise SetupError(
            f"TensorRT-LLM cannot serve this model (dtype {settings.dtype}, head size {config.head_size}): "
            f"{_summary(error)}; mend that, or {OTHER_ENGINE}"
        ) from error
    if settings.async_scheduling:
        _log.info("async_scheduling has no effect on TensorRT-LLM, which runs one step at a time here")
    return TrtllmEngine(Services(library, spans, metrics), limits, config.vocabulary)


def _summary(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, SetupError) else f"{type(error).__name__}: {line}"
