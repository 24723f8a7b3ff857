"""That a request's bytes do not depend on what runs beside it, and what the padding for that costs."""

import gc
import secrets
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from operator import eq
from typing import Any
from unittest import mock

import numpy as np

from build_scripts.gpu_check.report import Row, against
from build_scripts.gpu_check.workload import Workload
from triton_omni import Result
from triton_omni.ar.pytorch import engine
from triton_omni.tools.bench.target import seconds

_SAMPLED: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9, "seed": 1}
_MOST_FOR_PADDING = 1.03

Request = Callable[[], Result]


def compare(workload: Workload) -> Iterator[Row]:
    side, steps, text = workload.side // 2, workload.short_steps, workload.prompt()
    with workload.start(kernels="fused") as pipeline:
        draw = partial(workload.draw, pipeline, side, steps, return_latent=True)

        def ask(text: str = "", **inputs: object) -> Result:
            return workload.ask(pipeline, text, cache_salt=secrets.token_hex(8), **inputs)

        requests: dict[str, Request] = {
            "A picture": partial(draw, text),
            "An edit": partial(draw, text, images=[workload.picture(side)]),
            "An answer": partial(ask, text),
            "A sampled answer": partial(ask, text, **_SAMPLED),
        }
        chats = [partial(ask, **({} if n % 2 else _SAMPLED)) for n in range(workload.clients - 1)]
        companies: dict[str, Sequence[Request]] = {
            "beside a picture": [draw],
            f"beside {len(chats)} chats": chats,
        }
        for name, request in requests.items():
            alone = request()
            for company, others in companies.items():
                yield judge(f"{name}, {company}", alone, _together([*others, request])[-1])
    if workload.on_gpu:  # a CPU's runner does not pad
        yield from price_of_padding(workload)


def judge(name: str, alone: Result, crowded: Result) -> Row:
    difference, took = _difference(alone, crowded), f"in {crowded.info['timings_ms']['total']:.0f} ms"
    return Row(name, difference or "same bytes", "", "FAILED" if difference else "ok", took)


def _difference(first: Result, second: Result) -> str | None:
    if first.text != second.text:
        same = sum(1 for _ in takewhile(bool, map(eq, first.text, second.text)))
        return f"differs after {same} of {len(first.text)} characters"
    if not np.array_equal(first.latent, second.latent):
        return f"differs by {np.linalg.norm(first.latent - second.latent) / np.linalg.norm(first.latent):.2g}"
    return None if first.image_bytes == second.image_bytes else "differs in its pixels"


def _together(requests: Sequence[Request]) -> list[Result]:
    with ThreadPoolExecutor(len(requests)) as clients:
        return list(clients.map(lambda request: request(), requests))


def price_of_padding(workload: Workload) -> Iterator[Row]:
    """Answers in the runner's own batches, against batches that have just a row for each client."""

    def time_answers(*counts: int) -> list[float]:
        gc.collect()  # the last pipeline's weights
        with workload.start(kernels="fused") as pipeline:
            crowds = [[partial(workload.ask, pipeline)] * clients for clients in counts]
            return [min(seconds(partial(_together, crowd)) for _ in range(2)) for crowd in crowds]

    counts = 1, workload.clients
    for clients, padded in zip(counts, time_answers(*counts), strict=True):
        with mock.patch.object(engine, "choose_rows", lambda _, rows=clients: rows):
            (unpadded,) = time_answers(clients)
        yield against(
            f"Answers for {clients}, padded over unpadded", padded / unpadded, "", _MOST_FOR_PADDING
        )
