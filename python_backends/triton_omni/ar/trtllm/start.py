"""Starts the TensorRT-LLM engine, or raises a one-line error that says why it cannot start."""

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from llguidance import LLTokenizer

from triton_omni.api.errors import SetupError
from triton_omni.ar.trtllm.engine import TrtllmEngine
from triton_omni.ar.trtllm.job_runner import EngineParts
from triton_omni.ar.trtllm.kv_pool import TrtllmKvPool, Uploader
from triton_omni.ar.trtllm.limits import OTHER_ENGINE, TOKENS_PER_BLOCK, Limits, refuse_unsupported
from triton_omni.bagel.spec.config import TransformerConfig
from triton_omni.kv.tensors import SpanStore
from triton_omni.runtime.metrics import Metrics
from triton_omni.settings import Settings


def start_engine(
    export: Callable[[], Path],
    config: TransformerConfig,
    vocabulary: LLTokenizer,
    device: torch.device,
    spans: SpanStore,
    settings: Settings,
    metrics: Metrics,
) -> TrtllmEngine:
    """`export` gives the Qwen3 folder. It can take minutes, so it is called only if all else is in order."""
    refuse_unsupported(settings, config, str(device))
    try:
        from tensorrt_llm import __version__ as version

        if not version.startswith("1.2."):  # 1.3 moves the connector, and marks requests in another way
            raise SetupError(f"version {version} is installed")
        from triton_omni.ar.trtllm.client import TrtllmClient
    except Exception as error:  # without a driver or MPI, the library raises more than ImportError
        raise SetupError(
            f"ar_engine trtllm needs TensorRT-LLM 1.2, which cannot be imported ({_summary(error)}); "
            f"run the GPU image, or {OTHER_ENGINE}"
        ) from None

    folder, limits = export(), Limits.of(settings, config)
    try:
        with ExitStack() as cleanup:
            client = TrtllmClient(folder, config, settings, limits)
            cleanup.callback(client.close)
            _check_pool(client.pool, settings, limits, device)
            cleanup.pop_all()
    except Exception as error:
        raise SetupError(
            f"TensorRT-LLM cannot serve this model (dtype {settings.dtype}, head size {config.head_size}): "
            f"{_summary(error)}; mend that, or {OTHER_ENGINE}"
        ) from error
    parts = EngineParts(client, vocabulary, spans, Uploader(device, limits.uploaded_tokens), metrics)
    return TrtllmEngine(parts, limits, config.vocabulary)


def _check_pool(pool: TrtllmKvPool, settings: Settings, limits: Limits, device: torch.device) -> None:
    """Check the pool's device, dtype and size, as the library may not give what it was asked for."""
    if pool.device != device:
        raise SetupError(f"it runs on {pool.device}, but the AR stage's device is {device}")
    if pool.dtype != getattr(torch, settings.dtype):
        raise SetupError(f"it keeps KV in {pool.dtype}, but dtype is {settings.dtype}")
    if pool.blocks < limits.blocks:
        room = (pool.blocks - 1) * TOKENS_PER_BLOCK
        raise SetupError(f"it found memory for only {room} tokens of KV, so kv_cache_tokens must be lower")


def _summary(error: Exception) -> str:
    line = str(error).strip().partition("\n")[0]
    return line if isinstance(error, SetupError) else f"{type(error).__name__}: {line}"
