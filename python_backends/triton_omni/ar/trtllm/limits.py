"""What settings mean for TensorRT-LLM, and whether it has followed them."""

from dataclasses import dataclass

import torch

from triton_omni.api.errors import SetupError
from triton_omni.ar.trtllm.kv_pool import TOKENS_PER_BLOCK, TrtllmKvPool
from triton_omni.bagel.config import TransformerConfig, blocks_for
from triton_omni.runtime.settings import Settings


@dataclass(frozen=True)
class Limits:
    blocks: int
    job_tokens: int  # a job's prefix, ids and decoded tokens
    jobs: int  # running at once

    @classmethod
    def of(cls, settings: Settings, config: TransformerConfig) -> "Limits":
        tokens = settings.pool_tokens(config.context) + 1  # even a prefill samples one token
        blocks = blocks_for(tokens, TOKENS_PER_BLOCK)
        job_tokens = min(config.context, blocks * TOKENS_PER_BLOCK)
        return cls(blocks, job_tokens, min(settings.max_requests, blocks, job_tokens))


def check_pool(pool: TrtllmKvPool, settings: Settings, limits: Limits, device: torch.device) -> None:
    """The library takes device, dtype and size as wishes, so see what it made of them."""
    if pool.device != device:
        raise SetupError(f"it runs on {pool.device}, but the AR stage's device is {device}")
    if pool.dtype != getattr(torch, settings.dtype):
        raise SetupError(f"it keeps KV in {pool.dtype}, but dtype is {settings.dtype}")
    if pool.blocks < limits.blocks:
        room = (pool.blocks - 1) * TOKENS_PER_BLOCK
        raise SetupError(f"it found memory for only {room} tokens of KV, so kv_cache_tokens must be lower")
