"""Times whole requests, through a `Pipeline` or a server. An indented row is a detail of the one above."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from build_scripts.gpu_check.random_model import count_tokens
from build_scripts.gpu_check.report import Row, against
from build_scripts.gpu_check.workload import Model, Workload
from triton_omni import Result, Update
from triton_omni.api.images import encode
from triton_omni.tools.bench.models import BAGEL_7B
from triton_omni.tools.bench.target import seconds

Targets = Mapping[str, float]

# These are for an H100 with fused kernels, by `quantize`. They are seconds, tokens a second, and a ratio.
_TARGETS: dict[str | None, Targets] = {
    None: {
        "large draw": 9.3,
        "small draw": 1.0,
        "large edit": 17,
        "small edit": 1.6,
        "first token": 0.3,
        "alone": 170,
        "alone, new pictures": 146,
        "crowded": 2000,
        "served over Pipeline": 1.03,
    },
    "fp8": {"large draw": 6.3, "small draw": 0.65},
}


def targets_for(workload: Workload, quantize: str | None) -> Targets:
    judged = workload.config == BAGEL_7B and "H100" in workload.device_name
    return _TARGETS.get(quantize, {}) if judged else {}


def pictures(workload: Workload, model: Model, kinds: Iterable[str], targets: Targets) -> Iterator[Row]:
    large = workload.side, workload.long_steps, 1
    small = workload.side // 2, workload.short_steps, workload.repeats
    cases = {
        "large draw": ("Draw", *large),
        "small draw": ("Draw", *small),
        "large edit": ("Edit", *large),
        "small edit": ("Edit", *small),
    }
    for kind in kinds:
        (verb, side, steps, repeats), runs = cases[kind], []
        # Two short runs come first, to show what the first request of a size costs.
        for count in [3, 3] + [steps] * repeats:
            sources = [encode(workload.picture(side), "png")] if verb == "Edit" else []
            runs.append(_timed(partial(workload.draw, model, side, count, images=sources)))
        taken, result = sorted(runs[2:], key=lambda run: run[0])[repeats // 2]
        yield against(f"{verb} {side}², {steps} steps", taken, "s", targets.get(kind))
        phases = result.info["timings_ms"].items()
        yield Row("    its phases, ms", ", ".join(f"{phase} {ms:.0f}" for phase, ms in phases if ms))
        yield Row("    more for the first of its kind", runs[0][0] - runs[1][0], "s")


def _timed(request: Callable[[], Result]) -> tuple[float, Result]:
    began, result = time.perf_counter(), request()
    return time.perf_counter() - began, result


def questions(workload: Workload, model: Model, targets: Targets) -> Iterator[Row]:
    source, context = _cached_source(workload, model)
    waits = [_first_token_s(workload, model) for _ in range(workload.repeats)]
    yield against(
        "First token about a new picture", statistics.median(waits), "s", targets.get("first token")
    )
    for key, clients in ("alone", 1), ("crowded", workload.clients):
        name = f"Decoding for {clients}, each behind {context} tokens"
        yield _rate_together(name, _token_times(workload, model, [source] * clients), targets.get(key))
        sources = [_new_source(workload) for _ in range(clients)]
        rate = clients * workload.tokens / seconds(partial(_token_times, workload, model, sources))
        name = f"Answers of {workload.tokens} for {clients}, about new pictures"
        yield against(name, rate, "tokens/s", targets.get(f"{key}, new pictures"), at_least=True)


def sampling(workload: Workload, model: Model) -> Row:
    sources = [_cached_source(workload, model)[0]] * workload.clients
    times = _token_times(workload, model, sources, temperature=0.7, top_p=0.9)
    return _rate_together(f"Decoding for {workload.clients}, sampled with top_p", times, None)


def _new_source(workload: Workload) -> bytes:
    return encode(workload.picture(workload.side), "png")


def _cached_source(workload: Workload, model: Model) -> tuple[bytes, int]:
    """Put a picture into the span cache. Return it, with the number of tokens in a question about it."""
    source = _new_source(workload)
    return source, workload.ask(model, images=[source], max_tokens=1).info["usage"]["prompt_tokens"]


def _first_token_s(workload: Workload, model: Model) -> float:
    source, began = _new_source(workload), time.perf_counter()
    return _token_times(workload, model, [source], max_tokens=4)[0][0] - began


def _token_times(
    workload: Workload, model: Model, sources: list[bytes], **inputs: float
) -> list[list[float]]:
    """Ask about every source at once, each from its own client. Return when each client got its tokens."""

    def ask(source: bytes, text: str) -> list[float]:
        times: list[float] = []

        def note(update: Update) -> None:  # a server may send several tokens in one update
            times.extend([time.perf_counter()] * count_tokens(update.text))

        workload.ask(model, text, images=[source], on_update=note, **inputs)
        return times

    with ThreadPoolExecutor(len(sources)) as clients:
        return list(clients.map(ask, sources, [workload.prompt() for _ in sources]))


def _rate_together(name: str, times: list[list[float]], target: float | None) -> Row:
    """Measure the rate while all clients decode: from the latest first token to the earliest last one."""
    start, end = max(own[0] for own in times), min(own[-1] for own in times)
    if end <= start:
        return Row(name, "", status="skipped", note="they never decoded together; is /dev/shm too small?")
    rate = sum(start < at <= end for own in times for at in own) / (end - start)
    return against(name, rate, "tokens/s", target, at_least=True)
