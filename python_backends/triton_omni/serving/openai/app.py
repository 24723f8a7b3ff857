"""The routes."""

import asyncio
import threading
import time
from functools import partial
from pathlib import Path
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from triton_omni import demo
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.hub import locate
from triton_omni.errors import quote
from triton_omni.serving.openai import backend, chat, pictures
from triton_omni.serving.openai.body import read_fields
from triton_omni.serving.openai.errors import ApiError, unavailable
from triton_omni.serving.openai.fields import MODEL_ID, check_model
from triton_omni.serving.openai.replies import StreamedReply, WholeReply
from triton_omni.settings import Settings

_PLAYGROUND = Path(__file__).resolve().parent / "playground"


def create_app(settings: Settings, triton_address: str, ready: threading.Event) -> Starlette:
    card = _model_card(settings)

    def require_ready() -> None:
        if not ready.is_set():
            raise unavailable("the server is starting, restarting or shutting down")

    async def list_models(request: Request) -> Response:
        require_ready()
        return JSONResponse({"object": "list", "data": [card]})

    async def show_model(request: Request) -> Response:
        require_ready()
        check_model(request.path_params["name"])
        return JSONResponse(card)

    async def draw(request: Request, edit: bool) -> Response:
        require_ready()
        fields = await read_fields(request, settings)
        call = await asyncio.to_thread(pictures.read, fields, settings, edit=edit)
        return WholeReply(backend.run(triton_address, call), partial(pictures.reply, call))

    async def converse(request: Request) -> Response:
        require_ready()
        asked = await asyncio.to_thread(chat.read, await read_fields(request, settings), settings)
        events = backend.run(triton_address, asked.call)
        if asked.streams:
            return StreamedReply(events, partial(chat.chunks, asked))
        return WholeReply(events, partial(chat.reply, asked.call))

    async def show_playground(request: Request) -> Response:
        return FileResponse(_PLAYGROUND / "index.html")

    routes = [
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", show_model),
        Route("/v1/images/generations", partial(draw, edit=False), methods=["POST"]),
        Route("/v1/images/edits", partial(draw, edit=True), methods=["POST"]),
        Route("/v1/chat/completions", converse, methods=["POST"]),
        Route("/", show_playground),
        Mount("/playground", StaticFiles(directory=_PLAYGROUND)),
    ]
    kinds = (ApiError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, _answer_error))


def _model_card(settings: Settings) -> dict[str, Any]:
    checkpoint = Checkpoint(locate(settings.model))
    card = {"id": MODEL_ID, "object": "model", "created": int(time.time()), "owned_by": "triton-omni"}
    is_demo = checkpoint.folder == demo.CHECKPOINT
    return {
        **card,
        "max_side": checkpoint.config.largest_side,
        "demo_notice": demo.NOTICE if is_demo else None,
    }


async def _answer_error(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return error.response()
        case HTTPException():
            message = f"{request.method} {quote(request.scope['path'])}: {error.detail}"
            code = {404: "not_found", 405: "method_not_allowed"}.get(error.status_code, "invalid_argument")
            return ApiError(error.status_code, code, message, headers=error.headers).response()
        case ClientDisconnect():
            return ApiError(400, "cancelled", "the body ended early").response()
    return ApiError(500, "internal_error", "the server failed; its log says why").response()
