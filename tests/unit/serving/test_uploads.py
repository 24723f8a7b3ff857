"""The size cap, the byte budget and the stall timer."""

import asyncio
import random
from types import SimpleNamespace

import pytest
from starlette.requests import ClientDisconnect, Request

from triton_omni.serving.openai.http import uploads as uploads_module
from triton_omni.serving.openai.http.body import largest_body, read_fields
from triton_omni.serving.openai.http.uploads import StallTimer, Upload, Uploads
from triton_omni.serving.openai.wire.errors import ApiError
from triton_omni.settings import Settings

FORM = (b"content-type", b"multipart/form-data; boundary=x")
FILE = b'--x\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
BUDGET, LARGE_BUDGET, SMALL = 2560, 2240, 10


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
        scope = {"type": "http", "headers": headers, "state": {"stall_timer": StallTimer()}}
        task = asyncio.create_task(self.uploads(scope, messages.get, None))
        for _ in range(20):
            await asyncio.sleep(0)
        return task, messages


def held(uploads):
    return sum(upload.size for upload in uploads.in_flight)


def begin(uploads):
    uploads.in_flight.append(upload := Upload())
    return upload


def charge(uploads, upload, count):
    """Return the uploads that this refuses, and end their requests."""
    uploads.charge(upload, count)
    refused = [each for each in uploads.in_flight if each.refusal]
    for each in refused:
        uploads.in_flight.remove(each)
    return refused


def budget_with(*sizes):
    uploads = Uploads(None, Settings(body_budget_bytes=BUDGET))
    for size in sizes:
        assert charge(uploads, begin(uploads), size) == []
    return uploads


async def code_of(task):
    with pytest.raises(ApiError) as caught:
        await task
    return caught.value.body["error"]["code"]


def test_the_default_budget_admits_the_largest_body():
    for settings in (Settings(), Settings(max_images=100)):
        uploads = Uploads(None, settings)
        assert charge(uploads, begin(uploads), largest_body(settings)) == []


@pytest.mark.parametrize(("start", "headers"), [(b"{", ()), (FILE, (FORM,))], ids=["json", "form"])
@pytest.mark.parametrize("ending", ["disconnect", "cancel", "timeout", "close", "too large", "evicted"])
def test_every_ending_gives_the_bytes_back(ending, start, headers):
    async def run():
        port = Port(read_timeout_s=0.2 if ending == "timeout" else 60)
        older, more = await port.post(b"") if ending == "evicted" else (None, None)
        task, messages = await port.post(start.ljust(5000), (b"content-length", b"6000"), *headers)
        assert held(port.uploads) == 5000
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
        assert not port.uploads.in_flight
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
        assert held(port.uploads) == 5000
        port.may_answer.set()
        await task
        assert not port.uploads.in_flight

    asyncio.run(run())


def test_the_youngest_large_bodies_make_room_and_no_more_than_needed():
    uploads = budget_with(1000, 600, 600, SMALL)
    old, _, young, _ = uploads.in_flight
    assert charge(uploads, old, 100) == [young]
    assert held(uploads) == 1700 + SMALL


def test_nobody_is_refused_for_a_body_that_would_still_not_fit():
    uploads = budget_with(2000, 100, 100)
    middle = uploads.in_flight[1]
    assert charge(uploads, middle, 141) == [middle]


@pytest.mark.parametrize("seed", range(30))
def test_any_order_of_events_keeps_the_rules(seed):
    rng, uploads = random.Random(seed), budget_with()
    sizes = {}  # oldest first
    for _ in range(400):
        arriving = [upload for upload in sizes if not upload.complete]
        if not arriving or rng.random() < 0.3:
            sizes[begin(uploads)] = 0
        elif rng.random() < 0.15:
            uploads.in_flight.remove(upload := rng.choice(list(sizes)))
            del sizes[upload]
        else:
            upload, count = rng.choice(arriving), rng.randint(0, rng.choice([SMALL, 600]))
            sizes[upload] += count
            refused = charge(uploads, upload, count)
            if refused != [upload]:
                younger = arriving[arriving.index(upload) + 1 :]
                assert all(other in younger and sizes[other] > SMALL for other in refused)
            elif sizes[upload] <= SMALL:
                assert sum(size for size in sizes.values() if size <= SMALL) > BUDGET - LARGE_BUDGET
            for other in refused:
                del sizes[other]
            upload.complete = rng.random() < 0.1
        assert held(uploads) == sum(sizes.values()) <= BUDGET
        assert sum(size for size in sizes.values() if size > SMALL) <= LARGE_BUDGET


@pytest.mark.parametrize("seed", range(30))
def test_uploads_that_are_retried_at_once_all_get_through(seed):
    rng, uploads = random.Random(seed), budget_with(*[0] * 8)
    for _ in range(3000):
        upload = rng.choice(uploads.in_flight)
        for _ in charge(uploads, upload, 100):
            begin(uploads)
        if upload.size == 2200:
            uploads.in_flight.remove(upload)
        if not uploads.in_flight:
            return
    pytest.fail(f"{len(uploads.in_flight)} uploads never finished")


@pytest.fixture
def seconds_survived(monkeypatch):
    """Time a client that sends `rate` bytes each second, under a timeout of 30 s."""

    def survive(rate, head_start=0, most=1500):
        now = 0
        monkeypatch.setattr(uploads_module, "time", SimpleNamespace(monotonic=lambda: now))
        timer = StallTimer()
        timer.record(head_start)
        while now < most:
            now += 1
            if timer.lag_s > 30:
                return now - 1
            timer.record(rate)
        return most

    return survive


@pytest.mark.parametrize("rate", [8 << 10, 30_000, 10**6])
def test_a_slow_steady_upload_goes_on(seconds_survived, rate):
    assert seconds_survived(rate) == 1500


@pytest.mark.parametrize("head_start", [0, 10**8])
@pytest.mark.parametrize("rate", [0, 1, 100])
def test_a_stall_or_a_trickle_ends_whatever_came_before(seconds_survived, rate, head_start):
    assert seconds_survived(rate, head_start) == 30


def test_a_body_that_holds_much_must_come_faster(seconds_survived):
    assert seconds_survived(16 << 10, head_start=3 * 10**8) < 40
