"""A call is admitted whole or refused whole, and hears how long the queue is."""

import contextlib
import json
import select

from tests.support.server import wait_until
from tests.system.openai.support import ENDLESS_DRAWING


def test_of_eight_calls_for_ten_pictures_exactly_three_are_admitted(keyless_server):
    server, body = (
        keyless_server,
        json.dumps({"prompt": "a cat", "n": 10, "size": "16x16", **ENDLESS_DRAWING}),
    )
    with contextlib.ExitStack() as connections:
        calls = [connections.enter_context(server.connect()) for _ in range(8)]
        for call in calls:
            call.request("POST", "/v1/images/generations", body)

        def answered():
            return [call for call in calls if select.select([call.sock], [], [], 0)[0]]

        wait_until(lambda: len(answered()) >= 5)
        server.wait_for_requests(30)
        refusals = [call.getresponse() for call in answered()]
        assert [(each.status, bool(each.getheader("Retry-After"))) for each in refusals] == [(503, True)] * 5
    server.wait_until_idle()


def test_a_picture_that_would_be_late_is_told_when_to_retry(server):
    server.sdk.images.generate(prompt="a cat", extra_body={"num_inference_steps": 3})
    with server.busy_drawing():
        late = {"prompt": "a cat", "timeout_ms": 60_000, **ENDLESS_DRAWING}
        response, body = server.call("/v1/images/generations", late)
    assert (response.status, bool(response.getheader("Retry-After"))) == (503, True)
    assert "its deadline leaves" in json.loads(body)["error"]["message"]
    server.wait_until_idle()


def test_a_waiting_stream_is_told_its_position(server):
    def start():
        return server.chat("a cat", stream=True, modalities=["image"], num_inference_steps=100_000)

    def next_position(stream):
        return next(chunk.queue["position"] for chunk in stream if hasattr(chunk, "queue"))

    with start() as first:
        next(chunk for chunk in first if hasattr(chunk, "progress"))
        with start() as second, start() as third:
            assert (next_position(second), next_position(third)) == (1, 2)
            second.close()
            assert next_position(third) == 1
    server.wait_until_idle()
