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
        """Make the check that the `health` command makes."""
        request = infer_request(f"{self._name}_coordinator", {"message": HEALTH}, [])
        try:
            await self._channel.stub.ModelInfer(request, timeout=_HEALTH_S, metadata=self._channel.metadata)
        except grpc.RpcError as error:
            self._channel.reset()
            return " ".join(str(error.details()).split())
        return None

    async def generate(
        self, call: Call, arrival: Arrival, emit: Callable[[int, Update | Result], None]
    ) -> None:
        """Emit each sample's number with its updates, and then with its result."""
        inputs = {**call.request.given(), "messages": msgspec.msgpack.encode(call.parts)}
        request = infer_request(f"{self._name}_stream", inputs, [])
        request.id = arrival.request_id
        info = CallInfo(call.count, time.monotonic() - arrival.time)
        request.parameters[CALL_PARAMETER].string_param = msgspec.json.encode(info).decode()
        reader = ResponseReader()
        responses = self._channel.stub.ModelStreamInfer(
            [request], metadata=self._channel.metadata + arrival.trace
        )
        try:
            while (response := await responses.read()) is not grpc.aio.EOF:
                if is_last(response):
                    await responses.code()
                sample, event = reader.read(stream_outputs(response))
                if isinstance(event, Result):
                    event.info.pop("sample", None)
                    event.info["ignored"] = call.ignored
                if event:
                    emit(sample, event)
                if is_last(response):
                    return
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
    """Yield what `Backend.generate` emits. Closing this cancels the request.

    Nothing is yielded before all samples are admitted, so that a refusal can still be an HTTP status.
    A preview is dropped if a later picture arrives before the reader is ready for it.
    """
    arrivals: asyncio.Queue[tuple[int, Update | Result] | None] = asyncio.Queue()
    latest_picture: dict[int, Update | Result] = {}

    def put(sample: int, event: Update | Result) -> None:
        if event.image_bytes:
            latest_picture[sample] = event
        arrivals.put_nowait((sample, event))

    task = asyncio.create_task(backend.generate(call, arrival, put))
    task.add_done_callback(lambda _: arrivals.put_nowait(None))
    try:
        while item := await arrivals.get():
            sample, event = item
            is_preview = isinstance(event, Update) and event.event == "preview"
            if not is_preview or event is latest_picture[sample]:
                yield item
        task.result()
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)


async def all_results(events: Events) -> list[Result]:
    by_index = {index: event async for index, event in events if isinstance(event, Result)}
    return [by_index[index] for index in sorted(by_index)]
