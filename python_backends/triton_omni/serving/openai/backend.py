"""Calls `bagel_stream` over gRPC, where hanging up cancels the work."""

import asyncio
import base64
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from typing import Any

import grpc
from tritonclient.grpc.aio import InferenceServerClient

from triton_omni.client.over_grpc import to_tensors
from triton_omni.errors import parse_error
from triton_omni.result import Result, Update, to_update
from triton_omni.serving.openai.errors import ApiError, translate, unavailable
from triton_omni.serving.openai.fields import Call

Events = AsyncGenerator[tuple[int, Update | Result], None]

_CHANNEL_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # Triton is on this machine, whatever http_proxy says
    ("grpc.use_local_subchannel_pool", 1),  # or a restarted Triton would inherit the dead one's back-off
]


async def run(address: str, call: Call) -> Events:
    """Yield each request's number with its updates, then with its result. Closing this cancels them all.

    Nothing is yielded before all are admitted, so that a refusal can still be an HTTP status.
    """
    arrivals: asyncio.Queue[tuple[int, Update | Result | Exception]] = asyncio.Queue()

    async def relay(index: int) -> None:
        try:
            result = await _generate(address, call, index, lambda event: arrivals.put_nowait((index, event)))
            arrivals.put_nowait((index, result))
        except Exception as error:
            arrivals.put_nowait((index, error))

    tasks = [asyncio.create_task(relay(index)) for index in range(call.count)]
    unheard, unfinished = set(range(call.count)), call.count
    held: list[tuple[int, Update | Result]] = []
    try:
        while unfinished:
            index, event = await arrivals.get()
            if isinstance(event, Exception):
                raise event
            unheard.discard(index)
            unfinished -= isinstance(event, Result)
            held.append((index, event))
            while held and not unheard:
                yield held.pop(0)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


async def results(events: Events) -> list[Result]:
    by_index = {index: event async for index, event in events if isinstance(event, Result)}
    return [by_index[index] for index in sorted(by_index)]


async def _generate(address: str, call: Call, index: int, on_update: Callable[[Update], None]) -> Result:
    inputs = call.request.model_dump(mode="json", exclude_unset=True, exclude_none=True)
    inputs |= {"seed": call.first_seed + index, "images": call.sources}

    async def one_request() -> AsyncIterator[dict[str, Any]]:
        yield {
            "model_name": "bagel_stream",
            "inputs": to_tensors({name: value for name, value in inputs.items() if value != []}),
            "request_id": call.id if call.count == 1 else f"{call.id}-{index}",
        }

    pieces = []
    outcome: Result | ApiError = unavailable("the connection to Triton failed; it may be restarting")
    async with InferenceServerClient(address, channel_args=_CHANNEL_OPTIONS) as client:
        with suppress(grpc.RpcError):
            # Read to the stream's end: hanging up as a request completes can leave it in Triton for ever.
            async for response, error in client.stream_infer(one_request()):
                if error:
                    outcome = translate(parse_error(error.message()), call.names)
                    continue
                info = json.loads(response.as_numpy("info")[0])
                pieces.append(response.as_numpy("text_output")[0].decode())
                if info["event"] == "done":
                    del info["event"]
                    file = base64.b64decode(response.as_numpy("image")[0])
                    outcome = Result("".join(pieces), file, response.as_numpy("latent"), info)
                else:
                    on_update(to_update(info, pieces[-1]))
    if isinstance(outcome, ApiError):
        raise outcome
    return outcome
