"""The benchmarks. Each starts the servers that it needs, and times requests at the client."""

import math
import secrets
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial

import torch

from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.client import Client
from triton_omni.dit.guidance import branches_at, schedule
from triton_omni.jobs.messages import Guidance
from triton_omni.pipeline import Pipeline
from triton_omni.pipeline.memory.needs import ar_need, dit_need
from triton_omni.settings.planned import PlannedSettings
from triton_omni.tools.bench.interleaving import interleaving
from triton_omni.tools.bench.limits import Projections, linear_rate, projection_flops
from triton_omni.tools.bench.memory import peak_during, servers_host_bytes
from triton_omni.tools.bench.models import BAGEL_7B
from triton_omni.tools.bench.overload import overload
from triton_omni.tools.bench.parallel import parallel
from triton_omni.tools.bench.report import Measurement, ReportRow, Throughput
from triton_omni.tools.bench.schema import schema
from triton_omni.tools.bench.target import BenchTarget, at_once, best_seconds, chat, draw, seconds
from triton_omni.tools.bench.training import rollouts, swap

_SHARE_STEPS, _EDIT_STEPS, _FULL_STEPS = 7, 3, 50
_CLIENTS = (1, 2, 4, 8, 16)
_CONTEXT = 512


def share(target: BenchTarget) -> Iterator[Measurement]:
    """Compare the FLOPS that a picture's projections reach with the device's best rate."""
    config, side = target.config.transformer, target.side
    tokens = (side // target.config.latent_stride) ** 2 + 2
    guidance = Guidance(4.0, 1.0, (0.4, 1.0), "global", 0.0)
    passes = sum(len(branches_at(now, guidance)) for now in schedule(_SHARE_STEPS, 3.0)[:-1])
    device = target.device("dit")
    # Where a CPU only emulates bfloat16, float32's rate is the higher one.
    dtypes = dict.fromkeys([target.dtype, *[torch.float32] * (device.type == "cpu")])
    requests = {"text to image": 1.0, "with cfg_img_scale 1.5": 1.5}  # a third branch that equals the first
    rate, times = 0.0, dict.fromkeys(requests, math.inf)
    with target.serve(target.settings) as client:
        draw(client, side, 2)  # builds the kernels for these shapes
        for _ in range(target.repeats):
            rate = max(rate, *(linear_rate(config, tokens, device, dtype) for dtype in dtypes))
            for name, scale in requests.items():
                taken = seconds(partial(draw, client, side, _SHARE_STEPS, cfg_img_scale=scale))
                times[name] = min(times[name], taken)
    for name, taken in times.items():
        reached = projection_flops(config) * tokens * passes / taken
        yield Measurement(f"Share of the best rate, {side}², {name}", reached / 1e9, rate / 1e9, "GFLOPS")


def decode(target: BenchTarget) -> Iterator[Measurement | Throughput]:
    config, most = target.config.transformer, _CLIENTS[-1]
    projections = Projections(config, target.device("ar"), target.dtype, target.settings.quantize)
    one_row = all_rows = math.inf
    rounds = []
    with target.serve(target.settings) as client:
        for clients in _CLIENTS:
            _load(client, clients, tokens=4)
        for _ in range(target.repeats):
            one_row = min(one_row, projections.seconds(1))
            rounds.append([_load(client, clients, target.tokens) for clients in _CLIENTS])
            all_rows = min(all_rows, projections.seconds(most))
    loads = [max(tries, key=lambda load: load.tokens_a_second) for tries in zip(*rounds, strict=True)]
    yield from loads
    alone, crowded = loads[0].tokens_a_second, loads[-1].tokens_a_second
    yield Measurement(f"Tokens a second, {most} clients over one", crowded, alone, "tokens/s")
    yield Measurement("The same for the projections alone", most / all_rows, 1 / one_row, "tokens/s")
    yield Measurement("One client's time a token, over its projections'", 1000 / alone, 1000 * one_row, "ms")


def _load(client: Client, clients: int, tokens: int) -> Throughput:
    latencies: list[float] = []
    counts: list[int] = []

    def ask() -> None:
        latencies.append(
            seconds(lambda: counts.append(chat(client, tokens).info["usage"]["completion_tokens"]))
        )

    taken = seconds(partial(at_once, *[ask] * clients))
    return Throughput(clients, sum(counts) / taken, statistics.median(latencies))


def overhead(target: BenchTarget) -> Iterator[Measurement]:
    settings = target.settings
    with target.serve(settings) as client, closing(Pipeline(**dict(settings))) as pipeline:
        edits = [
            partial(draw, server, target.side, _EDIT_STEPS, images=target.source())
            for server in (client, pipeline)
        ]
        for server in client, pipeline:
            draw(server, target.side, 2, cfg_text_scale=1)
        through_triton, in_process = best_seconds(target.repeats, *edits)
    torch.cuda.empty_cache()  # the next server needs the pipeline's memory
    yield Measurement(f"A {target.side}² edit through Triton, over Pipeline", through_triton, in_process, "s")


def sharing(target: BenchTarget) -> Iterator[Measurement]:
    with target.serve(target.settings) as client:
        works = partial(draw, client, target.half_side, 4), partial(chat, client, 2 * target.tokens)
        draw(client, target.half_side, 2)
        drawing, chatting, both = best_seconds(target.repeats, *works, partial(at_once, *works))
    yield Measurement(
        f"A {target.half_side}² picture and a chat at once, over in turn", both, drawing + chatting, "s"
    )


def span_cache(target: BenchTarget) -> Iterator[Measurement]:
    def two_questions(client: Client) -> list[float]:
        ask = partial(
            client.generate,
            images=target.source(),
            modality="text",
            max_tokens=1,
            cache_salt=secrets.token_hex(8),
        )
        return [
            seconds(partial(ask, question)) for question in ("what shape is this?", "what color is this?")
        ]

    with target.serve(target.settings) as client:
        rounds = [two_questions(client) for _ in range(1 + target.repeats)]
    first, second = map(min, zip(*rounds, strict=True))
    yield Measurement("First token of a first question, over a second's", first, second, "s")


def step_cache(target: BenchTarget) -> Iterator[Measurement]:
    def best(quantize: str | None, step_cache: float) -> float:
        with target.serve(target.settings.model_copy(update={"quantize": quantize})) as client:
            draw(client, target.half_side, 2)
            return best_seconds(
                target.repeats, partial(draw, client, target.half_side, _FULL_STEPS, step_cache=step_cache)
            )[0]

    quantize = target.settings.quantize or ("int8" if target.settings.ar_engine == "pytorch" else None)
    yield Measurement(
        f"An exact {target.half_side}² picture, over step_cache 0.5 with {quantize or 'no int8'}",
        best(None, 0),
        best(quantize, 0.5),
        "s",
    )


def memory(target: BenchTarget) -> Iterator[Measurement]:
    """Measure peak memory for a picture with a long prompt, which both stages and the store must hold."""
    context = target.config.transformer.context
    short = min(_CONTEXT, min(context, target.settings.pool_tokens(context)) // 11)

    def peak(tokens: int) -> float:
        with target.serve(target.settings) as client:  # a fresh one, with little freed memory to reuse
            prompt = " a" * (tokens - 2)  # a token each, between two markers
            draw(client, target.config.latent_stride, 2)  # so that one-time allocations are not counted
            return peak_during(partial(draw, client, target.half_side, 2, prompt), target.device("dit")) / 1e6

    name = f"Peak memory beyond the weights, {10 * short} tokens over {short}"
    yield Measurement(name, peak(10 * short), peak(short), "MB")


def footprint(target: BenchTarget) -> Iterator[Measurement]:
    """Measure host memory after both stages have worked, so that their lazy allocations count."""
    files = {tensor.file for tensor in open_checkpoint(target.settings).tensors.values()}
    with target.serve(target.settings) as client:
        draw(client, target.config.latent_stride, 2)
        chat(client, 2)
        taken = servers_host_bytes()
    stored = sum(file.stat().st_size for file in files)
    yield Measurement("The server's host memory, over its checkpoint's size", taken / 1e9, stored / 1e9, "GB")


def weights(target: BenchTarget) -> Iterator[Measurement]:
    settings = PlannedSettings.of(target.settings, offload=False)
    dit = dit_need(BAGEL_7B, settings, "cuda:0", shared=bool(settings.share_weights))
    held = ar_need(BAGEL_7B, settings, "cuda:0").weights + dit.weights
    yield Measurement("Weights in both stages, calculated for BAGEL-7B", held / 1e9, None, "GB")


MEASURES: dict[str, Callable[[BenchTarget], Iterator[ReportRow]]] = {
    "share": share,
    "decode": decode,
    "schema": schema,
    "overhead": overhead,
    "sharing": sharing,
    "span-cache": span_cache,
    "step-cache": step_cache,
    "interleaving": interleaving,
    "parallel": parallel,
    "memory": memory,
    "footprint": footprint,
    "weights": weights,
    "swap": swap,
    "overload": overload,
    "rollouts": rollouts,
}
