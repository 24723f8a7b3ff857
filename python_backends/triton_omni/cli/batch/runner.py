"""Keeps a server busy with a batch's lines."""

import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import Queue
from typing import Any

from triton_omni.api.errors import Overloaded, RequestError
from triton_omni.api.result import Result
from triton_omni.cli.batch.lines import Line
from triton_omni.client import Client


def run_lines(
    client: Client, lines: Sequence[Line], concurrency: int
) -> Iterator[tuple[Line, Result | RequestError]]:
    """Yield outcomes as they arrive. Raise an error that would fail every line, such as a lost server."""
    waiting, answers = deque(lines), 0
    ended: Queue[tuple[Line, Result | Exception]] = Queue(concurrency)

    def run(line: Line) -> Result:
        nonlocal answers
        inputs: dict[str, Any] = line.request.given()
        while True:
            before = answers
            try:
                result = client.generate(**line.read_files(), **inputs)
            except Overloaded:
                if answers == before:  # otherwise this batch's own lines fill the server, so try again
                    raise
            else:
                answers += 1
                return result

    def work() -> None:
        with suppress(IndexError):
            while line := waiting.popleft():
                try:
                    ended.put((line, run(line)))
                except Exception as error:
                    ended.put((line, error))

    for _ in lines[:concurrency]:  # an executor's threads would make Ctrl-C wait for their pictures
        threading.Thread(target=work, daemon=True).start()
    try:
        for _ in lines:
            line, outcome = ended.get()
            if isinstance(outcome, Overloaded) or not isinstance(outcome, Result | RequestError):
                raise outcome
            yield line, outcome
    finally:
        waiting.clear()
