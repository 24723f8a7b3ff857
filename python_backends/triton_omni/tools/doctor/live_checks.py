"""Checks that send real requests to a private server: one for each AR engine and each group of ranks."""

import importlib.util
import time
from collections.abc import Iterator

import torch
from PIL import Image

from triton_omni.api.errors import RequestError, SetupError, StageFailed
from triton_omni.ar.trtllm.limits import refuse_unsupported
from triton_omni.bagel.loading.loader import choose_device
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.client import Client
from triton_omni.serving.launcher.supervisor import private_server
from triton_omni.settings import Settings, parse_settings
from triton_omni.tools.doctor.findings import Finding, Verdict

ENGINES = ("pytorch", "trtllm")


def why_unavailable(engine: str, settings: Settings, config: BagelConfig, device: torch.device) -> str | None:
    """Say why `engine` cannot be tried, if so. The chosen engine is always tried, so its failure counts."""
    if engine in ("pytorch", settings.ar_engine):
        return None
    if importlib.util.find_spec("tensorrt_llm") is None:
        return "TensorRT-LLM is not installed"
    if device.type != "cuda":
        return "TensorRT-LLM needs a GPU"
    try:
        refuse_unsupported(settings, config.transformer, str(device))
    except SetupError as reason:
        return str(reason)
    return None


def try_engine(engine: str, settings: Settings, config: BagelConfig) -> Iterator[Finding]:
    """Ask a question, which decodes after an image's KV. Then edit, which runs the VAE, ViT and DiT."""
    side = min(config.largest_side, 16 * config.latent_stride)
    source = Image.new("RGB", (side, side), "red")
    began = time.monotonic()
    with private_server(settings.model_copy(update={"ar_engine": engine})) as address:
        client, ready = Client(address, name=settings.name), time.monotonic()
        answer = client.generate("What is this?", [source], modality="text", max_tokens=4, ignore_eos=True)
        edit = client.generate(
            "make it blue", [source], width=side, height=side, num_inference_steps=3, seed=0
        )
        done = time.monotonic()
    if (tokens := answer.info["usage"]["completion_tokens"]) != 4:
        raise StageFailed(f"ar: asked for 4 tokens, and got {tokens}")
    if edit.image is None or edit.image.size != (side, side):
        raise StageFailed(f"dit: asked for a {side}x{side} picture, and got {edit.image}")
    work = f"answered and edited a {side}x{side} picture in {done - ready:.1f} s"
    yield Finding(f"engine {engine}", f"started in {ready - began:.1f} s; {work}")
    yield judge_kernels(edit.info["fingerprint"]["kernels"], settings)


def judge_kernels(ran: str, settings: Settings) -> Finding:
    """Warn if a stage on a GPU fell back to a plain kernel without being told to."""
    names = settings.ar_device, *settings.dit_devices
    on_gpus = all(choose_device(name or settings.device).type == "cuda" for name in names)
    if "except" in ran or ("plain" in ran and on_gpus and settings.kernels == "auto"):
        return Finding("kernels", f"{ran}, which is slower; --kernels fused names the cause", Verdict.WARNING)
    return Finding("kernels", ran)


def try_groups(settings: Settings, *, requests: bool) -> Iterator[Finding]:
    """Split a demo picture over each group of `dit_parallel`. Without it, try all GPUs, and only warn."""
    asked = settings.dit_parallel > 1
    for group in dict.fromkeys(_groups(settings)):
        devices = ", ".join(group)
        if not requests:
            yield Finding("ranks", f"{devices}: --no-requests was given", Verdict.SKIPPED)
            continue
        own = {"device": group[0], "dit_device": group, "dit_parallel": len(group), "dtype": settings.dtype}
        try:
            with private_server(parse_settings(own)) as address:  # its start runs the ranks' self-check
                Client(address).generate("a red circle", num_inference_steps=3, seed=0)
        except (SetupError, RequestError, OSError) as error:
            verdict = Verdict.BROKEN if asked else Verdict.WARNING
            yield Finding("ranks", f"--dit-parallel would fail on {devices}: {error}", verdict)
        else:
            yield Finding(
                "ranks", f"{devices} passed their self-check, and split a picture of the demo model"
            )


def _groups(settings: Settings) -> list[tuple[str, ...]]:
    if settings.dit_parallel > 1:
        return [tuple(map(str, settings.dit_group(index))) for index in range(len(settings.dit_devices))]
    gpus = torch.cuda.device_count() if set(settings.dit_devices) - {"cpu"} else 0
    # The order is reversed, so that the check cannot pass only because rank N is on GPU N.
    return [tuple(f"cuda:{index}" for index in reversed(range(gpus)))] if gpus > 1 else []
