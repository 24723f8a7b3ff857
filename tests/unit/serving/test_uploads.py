"""The limits on bodies, around a route that only reads."""

import asyncio

import pytest
from starlette.requests import ClientDisconnect, Request

from triton_omni.serving.openai.http.body import largest_body, read_fields
from triton_omni.serving.openai.http.uploads import Uploads
from triton_omni.serving.openai.wire.errors import ApiError
from triton_omni.settings import Settings

FORM = (b"content-type", b"multipart/form-data; boundary=x")
FILE = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'


class Port:
    def __init__(self, **settings):
        self.settings = Settings(**{"body_budget_bytes": 8000, **settings})
        self.uploads = Uploads(self._route, self.settings)
        self.may_answer = asyncio.Event()

    async def _route(self, scope, receive, send):
        await read_fields(Request(scope, receive), self.settings)
        await self.may_answer.wait()

    async def post(self, data, *headers, more=True):
        """Return the request's task, and the queue of its further messages."""
        messages = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": data, "more_body": more})
        task = asyncio.create_task(self.uploads({"type": "http", "headers": headers}, messages.get, None))
        for _ in range(20):
            await asyncio.sleep(0)
        return task, messages


async def code_of(task):
    with pytest.raises(ApiError) as caught:
        await task
    return caught.value.body["error"]["code"]


def test_the_default_budget_admits_the_largest_body():
    for settings in (Settings(), Settings(max_images=100)):
        assert Uploads(None, settings).budget.large_capacity >= largest_body(settings)


@pytest.mark.parametrize(("start", "headers"), [(b"{", ()), (FILE, (FORM,))], ids=["json", "form"])
@pytest.mark.parametrize("ending", ["disconnect", "cancel", "timeout", "close", "too large", "evicted"])
def test_every_ending_gives_the_bytes_back(ending, start, headers):
    async def run():
        port = Port(read_timeout_s=0.2 if ending == "timeout" else 60)
        older, more = await port.post(b"") if ending == "evicted" else (None, None)
        task, messages = await port.post(start.ljust(5000), (b"content-length", b"6000"), *headers)
        assert port.uploads.budget.held == 5000
        match ending:
            case "disconnect":
                messages.put_nowait({"type": "http.disconnect"})
                with pytest.raises(ClientDisconnect):
                    await task
            case "cancel":
                task.cancel()
                await asyncio.wait([task])
            case "timeout":
                assert await code_of(task) == "request_timeout"
            case "close":
                port.uploads.close()
                assert await code_of(task) == "unavailable"
            case "too large":
                messages.put_nowait({"type": "http.request", "body": bytes(2001), "more_body": True})
                assert await code_of(task) == "request_too_large"
            case "evicted":
                more.put_nowait({"type": "http.request", "body": b"{}".ljust(5000)})
                assert await code_of(task) == "overloaded"
                port.may_answer.set()
                await older
        assert port.uploads.budget.held == 0
        await asyncio.sleep(0)
        assert asyncio.all_tasks() == {asyncio.current_task()}

    asyncio.run(run())


def test_a_whole_body_is_charged_until_its_answer_and_outlasts_a_close():
    async def run():
        port = Port()
        task, _ = await port.post(b"\xef\xbb\xbf{}".ljust(5000), more=False)
        assert await code_of((await port.post(bytes(5000)))[0]) == "overloaded"
        port.uploads.close()
        assert await code_of((await port.post(b"{"))[0]) == "unavailable"
        assert port.uploads.budget.held == 5000
        port.may_answer.set()
        await task
        assert port.uploads.budget.held == 0

    asyncio.run(run())
