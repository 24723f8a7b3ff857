"""Responses whose work lasts only as long as the client listens."""

import asyncio
import base64
import json
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import aclosing
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from triton_omni.api.result import Result
from triton_omni.runtime.metrics import Metrics
from triton_omni.serving.openai.backend import Events
from triton_omni.serving.openai.wire.errors import ApiError
from triton_omni.serving.openai.wire.fields import Call

_PIECE_BYTES = 3 << 18  # a multiple of three, so that base64 pads only the last piece


def extras(call: Call, result: Result, *, logprobs: bool = False) -> dict[str, Any]:
    """The outputs of Triton's models for which the route has no field."""
    info = {key: value for key, value in result.info.items() if logprobs or key != "logprobs"}
    more: dict[str, Any] = {"latent": result.latent.tolist()} if call.request.return_latent else {}
    if trajectory := result.trajectory:
        more["trajectory"] = {
            "latents": trajectory.latents,  # `_Json` writes it in base64, as OpenAI sends embeddings
            "times": trajectory.times.tolist(),
            "log_probs": trajectory.log_probs.tolist(),
        }
    return {"info": info, **more}


class _Json:
    """A value as JSON. An array in it is encoded piece by piece, so that other requests go on meanwhile."""

    def __init__(self, value: object, encode: Callable[[object, Callable[[Any], str]], bytes]) -> None:
        self._arrays: list[memoryview] = []
        text = encode(value, self._set_aside)
        self._texts = text.split(self._mark.encode()) if self._arrays else [text]

    @cached_property
    def _mark(self) -> str:
        return secrets.token_hex(16)

    def __len__(self) -> int:
        return sum(map(len, self._texts)) + sum(4 * -(-len(array) // 3) for array in self._arrays)

    async def send(self, send: Send, *, more_body: bool) -> None:
        for text, array in zip(self._texts, self._arrays, strict=False):
            await send({"type": "http.response.body", "body": text, "more_body": True})
            for start in range(0, len(array), _PIECE_BYTES):
                piece = base64.b64encode(array[start : start + _PIECE_BYTES])
                await send({"type": "http.response.body", "body": piece, "more_body": True})
                await asyncio.sleep(0)
        await send({"type": "http.response.body", "body": self._texts[-1], "more_body": more_body})

    def _set_aside(self, array: NDArray[np.float32]) -> str:
        self._arrays.append(array.data.cast("B"))
        return self._mark


class _WhileConnected(Response):
    """Starlette lets a handler run on after a disconnect, and may notice one in a stream only by writing."""

    def __init__(self, events: Events) -> None:
        super().__init__()
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def answer() -> None:
            async with aclosing(self._events):
                await self._send(scope, receive, send)

        async def listen() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        tasks = answering, _ = asyncio.create_task(answer()), asyncio.create_task(listen())
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
        if not answering.cancelled():
            answering.result()

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        raise NotImplementedError


class WholeReply(_WhileConnected):
    def __init__(self, events: Events, render: Callable[[Events], Awaitable[dict[str, Any]]]) -> None:
        super().__init__(events)
        self._render = render

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        body = _Json(await self._render(self._events), lambda x, hook: msgspec.json.encode(x, enc_hook=hook))
        headers = [(b"content-length", b"%d" % len(body)), (b"content-type", b"application/json")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await body.send(send, more_body=False)


class StreamedReply(_WhileConnected):
    """Server-sent events. A chunk's `type` names its event, and an empty chunk only keeps the line open."""

    def __init__(
        self,
        events: Events,
        render: Callable[[Events], AsyncIterator[dict[str, Any]]],
        metrics: Metrics,
        ending: bytes = b"",
        render_error: Callable[[ApiError], Iterable[dict[str, Any]]] = lambda error: [error.body],
    ) -> None:
        super().__init__(events)
        self._render, self._render_error, self._metrics, self._ending = render, render_error, metrics, ending

    async def _send(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_event(chunk: dict[str, Any]) -> None:
            await _Json(chunk, _event).send(send, more_body=True)

        chunks = self._render(self._events)
        first = await anext(chunks)  # until here, an error has a status of its own
        headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"x-accel-buffering", b"no")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send_event(first)
        try:
            async for chunk in chunks:
                await send_event(chunk)
        except ApiError as error:
            error.record(scope, self._metrics)
            for chunk in self._render_error(error):
                await send_event(chunk)
        await send({"type": "http.response.body", "body": self._ending})


def _event(chunk: Any, hook: Callable[[Any], str]) -> bytes:
    """In ASCII, as some clients would break the line at U+2028 in the model's text."""
    if not chunk:
        return b":\n\n"
    name = f"event: {chunk['type']}\n" if "type" in chunk else ""
    return f"{name}data: {json.dumps(chunk, separators=(',', ':'), default=hook)}\n\n".encode()
