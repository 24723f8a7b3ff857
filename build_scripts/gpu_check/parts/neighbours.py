"""Checks that a request's bytes do not depend on what runs beside it, and times the padding for that."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

from build_scripts.gpu_check.report import Row, against
from build_scripts.gpu_check.verdicts import same_bytes
from build_scripts.gpu_check.workload import Workload
from triton_omni import Result
from triton_omni.ar.pytorch import engine, padded_runner
from triton_omni.tools.bench.target import at_once, seconds

_SAMPLED: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9, "seed": 1}
_PENALISED: dict[str, Any] = {"repetition_penalty": 1.1, "frequency_penalty": 0.2, "min_p": 0.05}
_CONSTRAINED: dict[str, Any] = {"structured_outputs": {"regex": "[a-z ]{9999}"}, "ignore_eos": False}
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
            "A penalised, constrained answer": partial(ask, text, **_SAMPLED, **_PENALISED, **_CONSTRAINED),
        }
        chats = [partial(ask, **({} if n % 2 else _SAMPLED)) for n in range(workload.clients - 1)]
        companies: dict[str, Sequence[Request]] = {
            "alone again": [],
            "beside a picture": [draw],
            f"beside {len(chats)} chats": chats,
        }
        for name, request in requests.items():
            alone = request()
            for company, others in companies.items():
                yield same_bytes(f"{name}, {company}", at_once(*others, request)[-1], alone)
    if workload.on_gpu:  # A CPU's runner does not pad.
        yield from price_of_padding(workload)


def price_of_padding(workload: Workload) -> Iterator[Row]:
    """Time answers in padded batches against batches that have just one row for each client."""
    kinds: dict[str, dict[str, Any]] = {"Greedy": {}, "Sampled": _SAMPLED}

    def time_answers(*counts: int) -> dict[str, float]:
        with workload.start(kernels="fused") as pipeline:
            workload.ask(pipeline, max_tokens=2, **_SAMPLED)  # Each kernel's first launch takes longer.
            return {
                f"{kind} answers for {clients}": seconds(
                    partial(at_once, *[partial(workload.ask, pipeline, **inputs)] * clients)
                )
                for clients in counts
                for kind, inputs in kinds.items()
            }

    padded = time_answers(1, workload.clients)
    for clients in 1, workload.clients:
        with (
            mock.patch.object(engine, "choose_rows", lambda _, rows=clients: rows),
            mock.patch.object(padded_runner, "SAMPLED_ROWS", None),
        ):
            for name, unpadded in time_answers(clients).items():
                yield against(f"{name}, padded over unpadded", padded[name] / unpadded, "", _MOST_FOR_PADDING)
