"""What settings mean for TensorRT-LLM, and which of them it cannot honour."""

from dataclasses import dataclass

import torch

from triton_omni.ar.foreign_pool import BLOCK_TOKENS, ForeignPool, blocks_for
from triton_omni.bagel.config import TransformerConfig
from triton_omni.errors import SetupError
from triton_omni.settings import Settings

OTHER_ENGINE = "use --ar-engine pytorch"

_KERNEL_HEAD_SIZES = (64, 128, 256)


@dataclass(frozen=True)
class Limits:
    blocks: int
    job_tokens: int  # a job's prefix, ids and decoded tokens
    jobs: int  # running at once

    @classmethod
    def of(cls, settings: Settings, config: TransformerConfig) -> "Limits":
        blocks = blocks_for(settings.pool_tokens(config.context) + 1)  # even a prefill samples one token
        job_tokens = min(config.context, blocks * BLOCK_TOKENS)
        return cls(blocks, job_tokens, min(settings.max_requests, blocks, job_tokens))


def refuse_unsupported(settings: Settings, config: TransformerConfig, device: torch.device) -> None:
    """What is known to fail, before gigabytes are exported and loaded."""
    if settings.max_batch_tokens != Settings.model_fields["max_batch_tokens"].default:
        raise SetupError(
            f"max_batch_tokens is {settings.max_batch_tokens}, but TensorRT-LLM must fit a whole prompt "
            f"in one step; leave it unset, or {OTHER_ENGINE}"
        )
    if settings.quantize:
        raise SetupError(
            f"quantize is {settings.quantize}, but the export that TensorRT-LLM runs is not quantised; "
            f"leave it unset, or {OTHER_ENGINE}"
        )
    if device.type != "cuda":
        return  # no CUDA kernel is asked for; `check_pool` finds out whether the library obliges
    if device.index:
        raise SetupError(
            f"the AR stage's device is {device}, but TensorRT-LLM takes the first visible GPU; "
            f"use --ar-device cuda:0 and order the GPUs with CUDA_VISIBLE_DEVICES, or {OTHER_ENGINE}"
        )
    if settings.dtype != "bfloat16":
        raise SetupError(
            f"dtype is {settings.dtype}, but TensorRT-LLM's Qwen3 kernel takes only bfloat16; "
            f"use --dtype bfloat16, or {OTHER_ENGINE}"
        )
    if config.head_size not in _KERNEL_HEAD_SIZES:
        raise SetupError(
            f"the model's head size is {config.head_size}, but TensorRT-LLM's Qwen3 kernel takes only "
            f"{', '.join(map(str, _KERNEL_HEAD_SIZES))}; {OTHER_ENGINE}"
        )


def check_pool(pool: ForeignPool, settings: Settings, limits: Limits, device: torch.device) -> None:
    """The library takes device, dtype and size as wishes, so see what it made of them."""
    if pool.device != device:
        raise SetupError(f"it runs on {pool.device}, but the AR stage's device is {device}")
    if pool.dtype != getattr(torch, settings.dtype):
        raise SetupError(f"it keeps KV in {pool.dtype}, but dtype is {settings.dtype}")
    if pool.blocks < limits.blocks:
        room = (pool.blocks - 1) * BLOCK_TOKENS
        raise SetupError(f"it found memory for only {room} tokens of KV, so kv_cache_tokens must be lower")
