"""Each measure starts the servers that it needs, and times them client to client."""

import math
import secrets
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import torch

from triton_omni.bench.limits import Projections, linear_rate, projection_flops
from triton_omni.bench.memory import MemoryWatch
from triton_omni.bench.models import BAGEL_7B
from triton_omni.bench.report import Figure, Load
from triton_omni.bench.subject import Subject, chat, draw, seconds
from triton_omni.client import Client
from triton_omni.dit.guidance import branches_at, schedule
from triton_omni.doctor.memory import ar_need, dit_need
from triton_omni.jobs import Guidance
from triton_omni.pipeline import Pipeline

_SHARE_STEPS, _EDIT_STEPS, _FULL_STEPS = 7, 3, 50
_CLIENTS = (1, 2, 4, 8, 16)
_CONTEXT = 512


def share(subject: Subject) -> Iterator[Figure]:
    """The time that the necessary passes' projections would take at the best rate, over the time taken."""
    config, side = subject.config.transformer, subject.side
    tokens = (side // subject.config.latent_stride) ** 2 + 2
    guidance = Guidance(4.0, 1.0, (0.4, 1.0), "global", 0.0)
    passes = sum(len(branches_at(now, guidance)) for now in schedule(_SHARE_STEPS, 3.0)[:-1])
    device = subject.device("dit")
    # Where a CPU only emulates bfloat16, float32's rate is the higher one.
    dtypes = dict.fromkeys([subject.dtype, *[torch.float32] * (device.type == "cpu")])
    requests = {"text to image": 1.0, "with cfg_img_scale 1.5": 1.5}  # a third branch that equals the first
    rate, times = 0.0, dict.fromkeys(requests, math.inf)
    with subject.serve(subject.settings) as client:
        draw(client, side, 2)  # builds the kernels for these shapes
        for _ in range(subject.repeats):
            rate = max(rate, *(linear_rate(config, tokens, device, dtype) for dtype in dtypes))
            for name, scale in requests.items():
                taken = seconds(partial(draw, client, side, _SHARE_STEPS, cfg_img_scale=scale))
                times[name] = min(times[name], taken)
    for name, taken in times.items():
        reached = projection_flops(config) * tokens * passes / taken
        yield Figure(f"Share of the best rate, {side}², {name}", reached / 1e9, rate / 1e9, "GFLOPS")


def decode(subject: Subject) -> Iterator[Figure | Load]:
    config, most = subject.config.transformer, _CLIENTS[-1]
    projections = Projections(config, subject.device("ar"), subject.dtype, subject.settings.quantize)
    one_row = all_rows = math.inf
    rounds = []
    with subject.serve(subject.settings) as client:
        for clients in _CLIENTS:
            _load(client, clients, tokens=4)
        for _ in range(subject.repeats):
            one_row = min(one_row, projections.seconds(1))
            rounds.append([_load(client, clients, subject.tokens) for clients in _CLIENTS])
            all_rows = min(all_rows, projections.seconds(most))
    loads = [max(tries, key=lambda load: load.tokens_a_second) for tries in zip(*rounds, strict=True)]
    yield from loads
    alone, crowded = loads[0].tokens_a_second, loads[-1].tokens_a_second
    yield Figure(f"Tokens a second, {most} clients over one", crowded, alone, "tokens/s")
    yield Figure("The same for the projections alone", most / all_rows, 1 / one_row, "tokens/s")
    yield Figure("One client's time a token, over its projections'", 1000 / alone, 1000 * one_row, "ms")


def _load(client: Client, clients: int, tokens: int) -> Load:
    latencies: list[float] = []
    counts: list[int] = []

    def ask() -> None:
        latencies.append(
            seconds(lambda: counts.append(chat(client, tokens).info["usage"]["completion_tokens"]))
        )

    taken = seconds(partial(_at_once, *[ask] * clients))
    return Load(clients, sum(counts) / taken, statistics.median(latencies))


def _at_once(*works: Callable[[], object]) -> None:
    with ThreadPoolExecutor(len(works)) as threads:
        for future in [threads.submit(work) for work in works]:
            future.result()


def overhead(subject: Subject) -> Iterator[Figure]:
    settings = subject.settings
    with subject.serve(settings) as client, closing(Pipeline(**dict(settings))) as pipeline:
        edits = [
            partial(draw, server, subject.side, _EDIT_STEPS, images=subject.source())
            for server in (client, pipeline)
        ]
        for server in client, pipeline:
            draw(server, subject.side, 2, cfg_text_scale=1)
        through_triton, in_process = subject.best_seconds(*edits)
    torch.cuda.empty_cache()  # the pipeline's, which the next server needs
    yield Figure(f"A {subject.side}² edit through Triton, over Pipeline", through_triton, in_process, "s")


def sharing(subject: Subject) -> Iterator[Figure]:
    with subject.serve(subject.settings) as client:
        works = partial(draw, client, _half(subject), 4), partial(chat, client, 2 * subject.tokens)
        draw(client, _half(subject), 2)
        drawing, chatting, both = subject.best_seconds(*works, partial(_at_once, *works))
    yield Figure(
        f"A {_half(subject)}² picture and a chat at once, over in turn", both, drawing + chatting, "s"
    )


def span_cache(subject: Subject) -> Iterator[Figure]:
    def two_questions(client: Client) -> list[float]:
        ask = partial(
            client.generate,
            images=subject.source(),
            modality="text",
            max_tokens=1,
            cache_salt=secrets.token_hex(8),
        )
        return [
            seconds(partial(ask, question)) for question in ("what shape is this?", "what color is this?")
        ]

    with subject.serve(subject.settings) as client:
        rounds = [two_questions(client) for _ in range(1 + subject.repeats)]
    first, second = map(min, zip(*rounds, strict=True))
    yield Figure("First token of a first question, over a second's", first, second, "s")


def step_cache(subject: Subject) -> Iterator[Figure]:
    def best(quantize: str | None, step_cache: float) -> float:
        with subject.serve(subject.settings.model_copy(update={"quantize": quantize})) as client:
            draw(client, _half(subject), 2)
            return subject.best_seconds(
                partial(draw, client, _half(subject), _FULL_STEPS, step_cache=step_cache)
            )[0]

    quantize = subject.settings.quantize or ("int8" if subject.settings.ar_engine == "pytorch" else None)
    yield Figure(
        f"An exact {_half(subject)}² picture, over step_cache 0.5 with {quantize or 'no int8'}",
        best(None, 0),
        best(quantize, 0.5),
        "s",
    )


def _half(subject: Subject) -> int:
    stride = subject.config.latent_stride
    return max(subject.side // 2 // stride, 1) * stride


def memory(subject: Subject) -> Iterator[Figure]:
    """A picture of a long prompt, so that both stages and the store hold the context."""
    context = subject.config.transformer.context
    short = min(_CONTEXT, min(context, subject.settings.pool_tokens(context)) // 11)

    def peak(tokens: int) -> float:
        with subject.serve(subject.settings) as client:  # a fresh one, with little freed memory to reuse
            prompt = " a" * (tokens - 2)  # a token each, between two markers
            draw(client, subject.config.latent_stride, 2)  # what any first request sets up is no context's
            watch = MemoryWatch(subject.device("dit"))
            return watch.peak_during(partial(draw, client, _half(subject), 2, prompt)) / 1e6

    name = f"Peak memory beyond the weights, {10 * short} tokens over {short}"
    yield Figure(name, peak(10 * short), peak(short), "MB")


def weights(subject: Subject) -> Iterator[Figure]:
    held = ar_need(BAGEL_7B, subject.settings, subject.device("ar")).weights
    held += dit_need(BAGEL_7B, subject.settings, subject.device("dit")).weights
    yield Figure("Weights in both stages, calculated for BAGEL-7B", held / 1e9, None, "GB")


MEASURES: dict[str, Callable[[Subject], Iterator[Figure | Load]]] = {
    "share": share,
    "decode": decode,
    "overhead": overhead,
    "sharing": sharing,
    "span-cache": span_cache,
    "step-cache": step_cache,
    "memory": memory,
    "weights": weights,
}
