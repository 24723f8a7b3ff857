"""TensorRT-LLM's limits, and the settings that it cannot honour. The launcher imports this without torch."""

from dataclasses import dataclass

from triton_omni.api.errors import SetupError
from triton_omni.bagel.spec.config import TransformerConfig, blocks_for
from triton_omni.settings import Settings

TOKENS_PER_BLOCK = 32  # TensorRT-LLM's; the PyTorch engine's blocks are smaller

_UPLOADED_TOKENS = 10_240  # both spans of BAGEL-7B's largest source image and a prompt: 587 MB
OTHER_ENGINE = "use --ar-engine pytorch"

_KERNEL_HEAD_SIZES = (64, 128, 256)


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


def refuse_unsupported(settings: Settings, config: TransformerConfig, device: str) -> None:
    """Refuse settings that are known to fail, before gigabytes are exported and loaded."""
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
    if not device.startswith("cuda"):
        return  # the limits below are those of its CUDA kernels
    if device not in ("cuda", "cuda:0"):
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
