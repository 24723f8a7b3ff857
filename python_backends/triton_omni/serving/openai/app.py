"""The Starlette application, which maps each URL to its handler and each exception to an error response."""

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

from triton_omni.api.errors import quote
from triton_omni.bagel import demo
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.runtime.metrics import Metrics
from triton_omni.serving.openai import backend
from triton_omni.serving.openai.backend.channel import TritonChannel
from triton_omni.serving.openai.backend.health import Health
from triton_omni.serving.openai.http.body import read_fields
from triton_omni.serving.openai.routes import chat, pictures
from triton_omni.serving.openai.routes.replies import StreamedReply, WholeReply
from triton_omni.serving.openai.routes.responses import reading, rendering
from triton_omni.serving.openai.wire import dialogue
from triton_omni.serving.openai.wire.errors import ApiError, invalid, unavailable
from triton_omni.serving.openai.wire.models import Model, find_model, listed_models
from triton_omni.settings import Settings

_PLAYGROUND = Path(__file__).resolve().parent / "playground"


def create_app(
    settings: Settings,
    channel: TritonChannel,
    ready: threading.Event,
    stop: threading.Event,
    metrics: Metrics,
) -> Starlette:
    checkpoint = open_checkpoint(settings, quiet=True)
    card, triton = _model_card(settings, checkpoint), backend.Backend(channel, settings.name)
    listed_models(settings)  # refuses a name that is given twice

    def card_of(model: Model) -> dict[str, Any]:
        return {"id": model.id, "parent": model.parent, **card}

    def require_ready() -> None:
        if not ready.is_set():
            raise _not_ready(stop.is_set(), channel.outage)

    async def list_models(request: Request) -> Response:
        require_ready()
        return JSONResponse({"object": "list", "data": [*map(card_of, listed_models(settings).values())]})

    async def show_model(request: Request) -> Response:
        require_ready()
        return JSONResponse(card_of(find_model(request.path_params["name"], settings)))

    async def draw(request: Request, edit: bool) -> Response:
        require_ready()
        fields = await read_fields(request, settings)
        call = await asyncio.to_thread(pictures.read, fields, settings, edit=edit)
        events, stride = backend.run(triton, call, request.state.arrival), checkpoint.config.latent_stride
        if call.streams:
            return StreamedReply(events, partial(pictures.chunks, call, stride, edit=edit), metrics)
        return WholeReply(events, partial(pictures.reply, call))

    def read_chat(request: Request, fields: dict[str, Any]) -> chat.Chat:
        # A refusal is counted by the kind of request.
        request.state.modality = dialogue.guess_modality(fields, settings)
        require_ready()
        return chat.read(fields, settings, ",".join(request.headers.getlist("prefer")))

    async def converse(request: Request) -> Response:
        asked = await asyncio.to_thread(read_chat, request, await read_fields(request, settings))
        events = backend.run(triton, asked.call, request.state.arrival)
        if asked.call.streams:
            return StreamedReply(events, partial(chat.chunks, asked), metrics, ending=b"data: [DONE]\n\n")
        return WholeReply(events, partial(chat.reply, asked.call))

    def read_response(request: Request, fields: dict[str, Any]) -> reading.Asked:
        request.state.modality = reading.guess_modality(fields, settings)
        require_ready()
        return reading.read(fields, settings)

    async def respond(request: Request) -> Response:
        asked = await asyncio.to_thread(read_response, request, await read_fields(request, settings))
        events, renderer = backend.run(triton, asked.call, request.state.arrival), rendering.Renderer(asked)
        if asked.call.streams:
            return StreamedReply(events, renderer.chunks, metrics, render_error=renderer.failure)
        return WholeReply(events, renderer.reply)

    async def show_playground(request: Request) -> Response:
        return FileResponse(_PLAYGROUND / "index.html")

    async def refuse(request: Request, error: Exception) -> Response:
        return _as_api_error(request, error).response(request.scope, metrics)

    routes = [
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", show_model),
        Route("/v1/images/generations", partial(draw, edit=False), methods=["POST"]),
        Route("/v1/images/edits", partial(draw, edit=True), methods=["POST"]),
        Route("/v1/chat/completions", converse, methods=["POST"]),
        Route("/v1/responses", respond, methods=["POST"]),
        Route("/health", Health(triton, ready).answer),
        Route("/", show_playground),
        Mount("/playground", StaticFiles(directory=_PLAYGROUND)),
    ]
    kinds = (ApiError, HTTPException, ClientDisconnect, RecursionError, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(kinds, refuse))


def _not_ready(stopping: bool, outage: str | None) -> ApiError:
    """`state` tells a client whether this server is worth waiting for."""
    state = "draining" if stopping else "restarting" if outage else "starting"
    error = unavailable("the server is shutting down" if stopping else outage or "the server is starting")
    error.body["error"]["state"] = state
    return error


def _model_card(settings: Settings, checkpoint: Checkpoint) -> dict[str, Any]:
    card = {"object": "model", "created": int(time.time()), "owned_by": "triton-omni"}
    is_demo = checkpoint.folder == demo.CHECKPOINT
    return {
        **card,
        "max_side": checkpoint.config.largest_side,
        **settings.model_dump(include={"max_steps", "max_images", "max_image_bytes", "max_image_pixels"}),
        "demo_notice": demo.NOTICE if is_demo else None,
    }


def _as_api_error(request: Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            message = f"{request.method} {quote(request.scope['path'])}: {error.detail}"
            code = {404: "not_found", 405: "method_not_allowed"}.get(error.status_code, "invalid_argument")
            return ApiError(error.status_code, code, message, headers=error.headers)
        case ClientDisconnect():
            return ApiError(400, "cancelled", "the body ended early")
        case RecursionError():  # The JSON was just shallow enough for the parser, but not for later code.
            return invalid(None, "the body's JSON is nested too deeply")
    return ApiError(500, "internal_error", "the server failed; its log says why")
