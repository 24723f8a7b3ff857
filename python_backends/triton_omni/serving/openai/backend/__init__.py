"""Calls `bagel_stream` over gRPC, where hanging up cancels the work."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable

import grpc
import msgspec

from triton_omni.api.errors import RequestError
from triton_omni.api.request import HEALTH
from triton_omni.api.result import Result, Update
from triton_omni.client.over_grpc import infer_request, is_last, stream_outputs
from triton_omni.client.responses import ResponseReader
from triton_omni.jobs.messages import CALL_PARAMETER, CallInfo
from triton_omni.serving.openai.backend.channel import TritonChannel
from triton_omni.serving.openai.http.arrival import Arrival
from triton_omni.serving.openai.wire.errors import translate, unavailable
from triton_omni.serving.openai.wire.fields import Call

Events = AsyncGenerator[tuple[int, Update | Result], None]

_HEALTH_S = 10


class Backend:
    def __init__(self, channel: TritonChannel, name: str) -> None:
        self._channel, self._name = channel, name

    async def find_fault(self) -> str | None:
        """The check of the `health` command."""
        request = infer_request(f"{self._name}_coordinator", {"message": HEALTH}, [])
        try:
            await self._channel.stub.ModelInfer(request, timeout=_HEALTH_S, metadata=self._channel.metadata)
        except grpc.RpcError as error:
            self._channel.reset()
            return " ".join(str(error.details()).split())
        return None

    async def generate(
        self, call: Call, index: int, arrival: Arrival, on_update: Callable[[Update], None]
    ) -> Result:
        inputs = {**call.request.given(), "seed": call.first_seed + index}
        request = infer_request(f"{self._name}_stream", inputs, call.sources)
        request.id = arrival.request_id + (f"-{index}" if call.count > 1 else "")
        followers, waited_s = 0 if index else call.count - 1, time.monotonic() - arrival.time
        info = CallInfo(call.id, followers, call.request.seed is None, waited_s)
        request.parameters[CALL_PARAMETER].string_param = msgspec.json.encode(info).decode()
        reader = ResponseReader()
        responses = self._channel.stub.ModelStreamInfer(
            [request], metadata=self._channel.metadata + arrival.trace
        )
        try:
            while (response := await responses.read()) is not grpc.aio.EOF:
                if is_last(response):
                    await responses.code()
                if isinstance(event := reader.read(stream_outputs(response)), Result):
                    event.info["ignored"] = call.ignored
                    return event
                on_update(event)
        except RequestError as error:
            refusal = translate(error, call.names)
            refusal.counted = True
            raise refusal from None
        except grpc.RpcError:
            self._channel.reset()
        finally:
            responses.cancel()
        raise unavailable(self._channel.outage or "the connection to Triton failed; it may be restarting")


async def run(backend: Backend, call: Call, arrival: Arrival) -> Events:
    """Yield each request's number with its updates, then with its result. Closing this cancels them all.

    Nothing is yielded before all are admitted, so that a refusal can still be an HTTP status. A preview is
    dropped if a later picture arrives before the reader is ready for it.
    """
    arrivals: asyncio.Queue[tuple[int, Update | Result | Exception]] = asyncio.Queue()
    latest_picture: dict[int, Update | Result] = {}

    async def relay(index: int) -> None:
        def put(event: Update | Result) -> None:
            if event.image_bytes:
                latest_picture[index] = event
            arrivals.put_nowait((index, event))

        try:
            put(await backend.generate(call, index, arrival, put))
        except Exception as error:
            arrivals.put_nowait((index, error))

    tasks = [asyncio.create_task(relay(0))]
    unheard, unfinished = set(range(call.count)), call.count
    held: list[tuple[int, Update | Result]] = []
    try:
        while unfinished:
            index, event = await arrivals.get()
            if isinstance(event, Exception):
                raise event
            if event.image_bytes and event is not latest_picture[index]:
                continue
            # The first is admitted for them all.
            tasks += [asyncio.create_task(relay(other)) for other in range(len(tasks), call.count)]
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
