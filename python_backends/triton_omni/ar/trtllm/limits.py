"""What settings mean for TensorRT-LLM. The memory plan asks too, so this does without torch."""

from dataclasses import dataclass

from triton_omni.bagel.spec.config import TransformerConfig, blocks_for
from triton_omni.settings import Settings

TOKENS_PER_BLOCK = 32  # TensorRT-LLM's; the PyTorch engine's blocks are smaller

_UPLOADED_TOKENS = 10_240  # both spans of BAGEL-7B's largest source image and a prompt: 587 MB


@dataclass(frozen=True)
class Limits:
    blocks: int
    job_tokens: int  # a job's prefix, ids and decoded tokens
    jobs: int  # running at once
    uploaded_tokens: int  # of prefixes that wait on the device, beside the pool

    @classmethod
    def of(cls, settings: Settings, config: TransformerConfig) -> "Limits":
        tokens = settings.pool_tokens(config.context)
        blocks = blocks_for(tokens + 1, TOKENS_PER_BLOCK)  # even a prefill samples one token
        job_tokens = min(config.context, blocks * TOKENS_PER_BLOCK)
        jobs = min(settings.max_requests, blocks, job_tokens)
        return cls(blocks, job_tokens, jobs, min(tokens, _UPLOADED_TOKENS))
