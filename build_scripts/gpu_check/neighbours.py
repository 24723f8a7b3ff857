"""Whether a request's bytes depend on what runs beside it. On a CPU they must not; on a GPU they may."""

import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import takewhile
from operator import eq

import numpy as np

from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.workload import Workload
from triton_omni import Result


def compare(workload: Workload) -> Iterator[Row]:
    side, steps, text = workload.side // 2, workload.short_steps, workload.prompt()
    with workload.start(kernels="fused") as pipeline:
        draw = partial(workload.draw, pipeline, side, steps, return_latent=True)

        def ask(text: str = "") -> Result:
            return workload.ask(pipeline, text, cache_salt=secrets.token_hex(8))

        requests: dict[str, Callable[[], Result]] = {
            "A picture": partial(draw, text),
            "An edit": partial(draw, text, images=[workload.picture(side)]),
            "An answer": partial(ask, text),
        }
        companies: dict[str, list[Callable[[], Result]]] = {
            "alone again": [],
            "beside a picture": [draw],
            f"beside {workload.clients - 1} chats": [ask] * (workload.clients - 1),
        }
        for name, request in requests.items():
            alone = request()
            for company, others in companies.items():
                with ThreadPoolExecutor(len(others) + 1) as clients:
                    *_, result = clients.map(lambda each: each(), [*others, request])
                difference = _difference(alone, result)
                forbidden = difference and not (others and workload.on_gpu)
                took = f"in {result.info['timings_ms']['total']:.0f} ms"
                yield Row(
                    f"{name}, {company}", difference or "same bytes", "", "FAILED" if forbidden else "", took
                )


def _difference(first: Result, second: Result) -> str | None:
    if first.text != second.text:
        same = sum(1 for _ in takewhile(bool, map(eq, first.text, second.text)))
        return f"differs after {same} of {len(first.text)} characters"
    if not np.array_equal(first.latent, second.latent):
        return f"differs by {np.linalg.norm(first.latent - second.latent) / np.linalg.norm(first.latent):.2g}"
    return None
