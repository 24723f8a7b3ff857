"""Checks that answers keep their bytes when they are swapped out of a full pool and back in."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.verdicts import check, same_bytes
from build_scripts.gpu_check.workload import Workload
from triton_omni import Result
from triton_omni.api.images import encode
from triton_omni.ar.pytorch.sequence import TURN_STEPS
from triton_omni.runtime.metrics import BufferedMetrics, Metric, Metrics

_CLIENTS, _TOKENS = 4, 8 * TURN_STEPS
_PROMPT_TOKENS = 64  # A prompt has at most this many, with all its markers.


def compare(workload: Workload) -> Iterator[Row]:
    questions = [(workload.prompt(), encode(workload.picture(workload.side), "png")) for _ in range(_CLIENTS)]
    room_for_one = workload.config.vit.grid**2 + _PROMPT_TOKENS + _TOKENS
    metrics = BufferedMetrics()  # A `Pipeline` would otherwise drop its counts.
    with (
        mock.patch.object(Metrics, "record", metrics.record),
        workload.start(kv_cache_tokens=room_for_one) as pipeline,
    ):

        def ask(client: int) -> Result:
            (text, source), sampling = questions[client], {"temperature": client % 2, "seed": client}
            return workload.ask(pipeline, text, images=[source], max_tokens=_TOKENS, **sampling)

        def preemptions() -> float:
            return sum(count for name, _, count in metrics.take() if name == Metric.PREEMPTIONS_TOTAL.name)

        undisturbed = list(map(ask, range(_CLIENTS)))
        yield check("Preemptions, of one answer at a time", count := preemptions(), count == 0)
        began = time.perf_counter()
        with ThreadPoolExecutor(_CLIENTS) as clients:
            crowded = list(clients.map(ask, range(_CLIENTS)))
        taken = time.perf_counter() - began
        yield check(
            f"Preemptions, of {_CLIENTS} at once in a pool for one", count := preemptions(), count > 0
        )
    for client, pair in enumerate(zip(crowded, undisturbed, strict=True)):
        yield same_bytes(
            f"Answer {client}, {'sampled' if client % 2 else 'greedy'}, crowded and alone", *pair
        )
    yield Row(f"{_CLIENTS} answers of {_TOKENS} tokens in that pool", taken, "s")
