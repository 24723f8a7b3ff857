"""Measures a server's throughput under overload, and how much requests slow each other down."""

import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from typing import NamedTuple

from triton_omni.api.errors import Overloaded, Timeout
from triton_omni.api.result import Update
from triton_omni.client import Client
from triton_omni.tools.bench.report import Delivery, Measurement
from triton_omni.tools.bench.target import BenchTarget, chat, draw, seconds, uncached

_STEPS, _SMALL_STEPS, _LARGE_STEPS = 50, 10, 1000
_ALONE, _BURST, _OFFERED = 5, 32, (0.5, 1, 2, 3)
_SPELL, _DEADLINE = 24, 4  # for steady arrivals, in multiples of one picture's time on an idle server


class _Outcome(NamedTuple):
    error: type[Exception] | None
    sent: float
    ended: float


def overload(target: BenchTarget) -> Iterator[Measurement | Delivery]:
    with target.serve(target.settings) as client:
        picture = partial(draw, client, min(target.side, 4 * target.config.latent_stride))
        usual = partial(picture, _STEPS)
        usual()
        yield from _bursts(usual, min(_BURST, target.settings.max_image_requests))
        yield from _steady_arrivals(usual)
        yield from _neighbours(target, client, picture)


def _bursts(picture: Callable[..., object], count: int) -> Iterator[Measurement]:
    outcomes, alone_s = _offer(picture, [0] * count)
    latency_s = statistics.mean(each.ended - each.sent for each in outcomes)
    in_order_s = alone_s * (count + 1) / 2
    yield Measurement(f"{count} pictures at once: mean latency, over in order", latency_s, in_order_s, "s")
    outcomes, _ = _offer(picture, [0] * count, deadline=count / 2)
    delivered = sum(not each.error for each in outcomes)
    yield Measurement(
        "Those delivered by a deadline that has time for half", delivered, count / 2, "pictures"
    )


def _steady_arrivals(picture: Callable[..., object]) -> Iterator[Measurement | Delivery]:
    """Send pictures at multiples of the capacity, which is the rate of drawing them one after another."""
    for load in _OFFERED:
        outcomes, alone_s = _offer(
            picture, [index / load for index in range(round(_SPELL * load))], _DEADLINE
        )
        sending_s = (outcomes[-1].sent - outcomes[0].sent) * len(outcomes) / (len(outcomes) - 1)
        errors = [each.error for each in outcomes]
        rate = errors.count(None) / max(sending_s, max(each.ended for each in outcomes) - outcomes[0].sent)
        offered = len(outcomes) / sending_s * alone_s
        yield Delivery(offered, rate * alone_s, errors.count(Overloaded), errors.count(Timeout))
        if load == 2:
            yield Measurement(
                "Delivered at twice the capacity, over the capacity", rate, 1 / alone_s, "a second"
            )
            if waits := [each.ended - each.sent for each in outcomes if each.error is Overloaded]:
                yield Measurement(
                    "A refusal's time, over a picture's", statistics.median(waits), alone_s, "s"
                )


def _offer(
    picture: Callable[..., object], times: Sequence[float], deadline: float | None = None
) -> tuple[list[_Outcome], float]:
    """Send pictures at `times`. Return the outcomes, and one picture's seconds on an idle server.

    Those seconds are the unit of `times` and `deadline`. They are measured before and after, as machines
    drift.
    """
    before_s = _median_seconds(picture, _ALONE)
    request = partial(picture, timeout_ms=deadline and round(1000 * deadline * before_s))
    outcomes = _send(request, [at * before_s for at in times])
    return outcomes, (before_s + _median_seconds(picture, _ALONE)) / 2


def _neighbours(target: BenchTarget, client: Client, picture: Callable[..., object]) -> Iterator[Measurement]:
    source = target.source()
    usual, small = partial(picture, _STEPS), partial(picture, _SMALL_STEPS)
    large = partial(picture, min(_LARGE_STEPS, target.settings.max_steps))
    question = partial(uncached, client, "what is this?", images=source, modality="text", max_tokens=4)
    long_chat = partial(uncached, client, modality="text", max_tokens=4096, ignore_eos=True)
    cases: list[tuple[str, Callable[[], object], int, Callable[..., object]]] = [
        ("A picture beside 8 askers about fresh images", usual, 8, question),
        ("A picture beside 2 chats of 4,096 tokens", usual, 2, long_chat),
        ("A short chat beside 2 chats of 4,096 tokens", partial(chat, client, 32), 2, long_chat),
        ("A small picture beside 3 of 1,000 steps", small, 3, large),
        ("A picture beside 3 clients of small ones", usual, 3, small),
    ]
    for name, work, count, neighbour in cases:
        alone_s = _median_seconds(work, _ALONE)
        with _repeating(neighbour, count):
            beside_s = _median_seconds(work, _ALONE)
        yield Measurement(f"{name}, over alone", beside_s, alone_s, "s")


def _median_seconds(work: Callable[[], object], count: int) -> float:
    return statistics.median(seconds(work) for _ in range(count))


def _send(request: Callable[[], object], times: Sequence[float]) -> list[_Outcome]:
    """Send each request at its own time, without waiting for the earlier ones."""
    start = time.perf_counter()

    def send(at: float) -> _Outcome:
        time.sleep(max(0, start + at - time.perf_counter()))
        sent = time.perf_counter()
        try:
            request()
        except (Overloaded, Timeout) as error:
            return _Outcome(type(error), sent, time.perf_counter())
        return _Outcome(None, sent, time.perf_counter())

    with ThreadPoolExecutor(len(times)) as clients:
        return list(clients.map(send, times))


class _Stop(Exception):
    """Raised in `on_update`, it cancels the request."""


@contextmanager
def _repeating(request: Callable[..., object], clients: int) -> Iterator[None]:
    """Keep `clients` repeating `request` during the block, which begins once all of them are running."""
    started, done = [threading.Event() for _ in range(clients)], threading.Event()

    def repeat(heard: threading.Event) -> None:
        def listen(_: Update) -> None:
            heard.set()
            if done.is_set():
                raise _Stop

        try:
            with suppress(_Stop):
                while True:
                    request(on_update=listen)
        finally:
            heard.set()

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(repeat, heard) for heard in started]
        try:
            for heard in started:
                heard.wait()
            yield
        finally:
            done.set()
    for client in running:
        client.result()
