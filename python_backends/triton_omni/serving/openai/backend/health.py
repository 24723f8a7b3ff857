"""The `/health` route. It needs no key, so it says only yes or no, and concurrent callers share one check."""

import asyncio
import logging
import threading

from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from triton_omni.serving.openai.backend import Backend

_log = logging.getLogger(__name__)


class Health:
    def __init__(self, backend: Backend, ready: threading.Event) -> None:
        self._backend, self._ready = backend, ready
        self._check: asyncio.Task[None] | None = None
        self._fault: str | None = None

    async def answer(self, request: Request) -> Response:
        if self._ready.is_set():
            if self._check is None or self._check.done():
                self._check = asyncio.create_task(self._ask_triton())
            await asyncio.shield(self._check)
            if self._fault is None and self._ready.is_set():
                return JSONResponse({"status": "ok"})
        return JSONResponse({"status": "unavailable"}, 503)

    async def _ask_triton(self) -> None:
        fault = await self._backend.find_fault()
        if fault and fault != self._fault:
            _log.warning("/health fails: %s", fault)
        self._fault = fault
