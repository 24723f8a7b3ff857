"""Whole requests through `Pipeline`, from the call to the encoded picture."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from build_scripts.gpu_check import profiles
from build_scripts.gpu_check.report import Row, against
from build_scripts.gpu_check.workload import Workload
from triton_omni import Pipeline, Result, Update
from triton_omni.api.images import encode
from triton_omni.tools.bench.limits import linear_rate
from triton_omni.tools.bench.models import BAGEL_7B
from triton_omni.tools.bench.target import seconds

# For an H100 with fused kernels, by `quantize`: seconds, and tokens a second.
_TARGETS: dict[str | None, dict[str, float]] = {
    None: {"large": 9.3, "small": 1.0, "edit": 1.6, "alone": 170, "crowded": 2000},
    "fp8": {"large": 6.3},
}


def measure(workload: Workload, kernels: str, quantize: str | None) -> Iterator[Row]:
    if not workload.can_quantize(quantize):
        yield Row(f"{workload.device_name} has no {quantize}", "", status="skipped")
        return
    config, device = workload.config, workload.device
    judged = kernels == "fused" and config == BAGEL_7B and "H100" in workload.device_name
    targets = _TARGETS.get(quantize, {}) if judged else {}
    yield Row("Layers; width", f"{config.transformer.layers}; {config.transformer.width}")
    began = time.perf_counter()
    with workload.start(kernels=kernels, quantize=quantize) as pipeline:
        yield Row("Start, with the weights, the kernels and the graphs", time.perf_counter() - began, "s")
        yield from _pictures(workload, pipeline, targets)
        yield from _answers(workload, pipeline, targets)
        if workload.on_gpu:
            yield Row("Peak memory, with the pool", torch.cuda.max_memory_allocated(device) / 1e9, "GB")
            rate = linear_rate(config.transformer, 2 * config.latent_grid**2, device, torch.bfloat16)
            yield Row("The card's best bfloat16 matrix-multiply rate", rate / 1e12, "TFLOP/s")
        yield from _profiles(workload, pipeline)  # last, as the profiler slows all later launches


def _pictures(workload: Workload, pipeline: Pipeline, targets: dict[str, float]) -> Iterator[Row]:
    half = workload.side // 2
    for key, verb, side, steps, repeats in [
        ("large", "Draw", workload.side, workload.long_steps, 1),
        ("small", "Draw", half, workload.short_steps, workload.repeats),
        ("edit", "Edit", half, workload.short_steps, workload.repeats),
    ]:
        runs = []
        for count in [3, 3] + [steps] * repeats:  # two short ones show what a size's first request costs
            sources = [encode(workload.picture(side), "png")] if verb == "Edit" else []
            runs.append(_timed(partial(workload.draw, pipeline, side, count, images=sources)))
        taken, result = sorted(runs[2:], key=lambda run: run[0])[repeats // 2]
        yield against(f"{verb} {side}², {steps} steps", taken, "s", targets.get(key))
        phases = result.info["timings_ms"].items()
        yield Row("    its phases, ms", ", ".join(f"{phase} {ms:.0f}" for phase, ms in phases if ms))
        yield Row("    more for the first of its kind", runs[0][0] - runs[1][0], "s")


def _timed(request: Callable[[], Result]) -> tuple[float, Result]:
    began, result = time.perf_counter(), request()
    return time.perf_counter() - began, result


def _answers(workload: Workload, pipeline: Pipeline, targets: dict[str, float]) -> Iterator[Row]:
    source = encode(workload.picture(workload.side), "png")
    context = workload.ask(pipeline, images=[source], max_tokens=1).info["usage"]["prompt_tokens"]
    for key, clients in ("alone", 1), ("crowded", workload.clients):
        name = f"Decoding for {clients}, each behind {context} tokens"
        yield _rate_together(name, _token_times(workload, pipeline, [source] * clients), targets.get(key))
        sources = [encode(workload.picture(workload.side), "png") for _ in range(clients)]
        taken = seconds(partial(_token_times, workload, pipeline, sources))
        name = f"    with new pictures read, for answers of {workload.tokens}"
        yield Row(name, clients * workload.tokens / taken, "tokens/s")
    times = _token_times(workload, pipeline, [source] * workload.clients, temperature=0.7, top_p=0.9)
    yield _rate_together(f"Decoding for {workload.clients}, sampled with top_p", times, None)


def _token_times(
    workload: Workload, pipeline: Pipeline, sources: list[bytes], **inputs: float
) -> list[list[float]]:
    """A client for each source asks at once. Return when each got its tokens."""

    def ask(source: bytes, text: str) -> list[float]:
        times = []

        def note(update: Update) -> None:
            if update.text:
                times.append(time.perf_counter())

        workload.ask(pipeline, text, images=[source], on_update=note, **inputs)
        return times

    with ThreadPoolExecutor(len(sources)) as clients:
        return list(clients.map(ask, sources, [workload.prompt() for _ in sources]))


def _rate_together(name: str, times: list[list[float]], target: float | None) -> Row:
    """From the last client's first token until the first client's last."""
    start, end = max(own[0] for own in times), min(own[-1] for own in times)
    if end <= start:
        return Row(name, "", status="skipped", note="they never decoded together; is /dev/shm too small?")
    rate = sum(start < at <= end for own in times for at in own) / (end - start)
    return against(name, rate, "tokens/s", target, at_least=True)


def _profiles(workload: Workload, pipeline: Pipeline) -> Iterator[Row]:
    text, source = workload.prompt(), encode(workload.picture(workload.side), "png")

    def draw(more: int) -> object:
        return workload.draw(pipeline, workload.side, 2 + more, text, cfg_interval=(0, 1))

    def ask(more: int) -> object:
        return workload.ask(pipeline, text, images=[source], max_tokens=2 + more)

    ask(0)  # puts the picture into the span cache
    yield from profiles.one_step(f"A guided {workload.side}² step", draw, 2, workload.on_gpu)
    yield from profiles.one_step("A decoding step of one row", ask, workload.tokens // 12, workload.on_gpu)
