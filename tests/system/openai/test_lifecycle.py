"""Disconnects, overload, deadlines, restarts and shutdown."""

import contextlib
import json
import signal

import openai
import pytest

from tests.support.server import START_S, wait_until
from tests.system.openai.support import ENDLESS_DRAWING, FLAGS, QUICK, OpenAIServer, file_in, files_in


def endless_stream(server, **extra):
    """A stream whose denoising has begun."""
    stream = server.chat("a cat", stream=True, modalities=["image"], **ENDLESS_DRAWING, **extra)
    next(chunk for chunk in stream if hasattr(chunk, "progress"))
    return stream


def test_leaving_a_whole_reply_stops_all_its_pictures(server):
    before = server.ended("cancelled")
    with server.busy_drawing(3):
        pass
    wait_until(lambda: server.ended("cancelled") == before + 3, what="three cancellations")
    server.wait_until_idle()


def test_leaving_a_stream_stops_the_work(server):
    before = server.ended("cancelled")
    endless_stream(server).close()
    wait_until(lambda: server.ended("cancelled") == before + 1, what="a cancellation")
    server.wait_until_idle()


@pytest.mark.parametrize("stream", [False, True])
def test_overload_says_when_to_retry_and_gives_back_what_was_admitted(server, stream):
    with server.busy_drawing(2):
        with pytest.raises(openai.InternalServerError, match="max_image_requests") as caught:
            server.chat("a cat", stream=stream, modalities=["image"], n=2, **ENDLESS_DRAWING)
        server.wait_for_requests(2)
    assert (caught.value.status_code, caught.value.code) == (503, "overloaded")
    assert int(caught.value.response.headers["Retry-After"]) > 0
    server.wait_until_idle()


def test_the_sdk_does_not_retry_a_timeout(server):
    before = server.ended("timeout")
    with pytest.raises(openai.InternalServerError) as caught:
        server.new_sdk(max_retries=2).images.generate(
            prompt="a cat", extra_body={"timeout_ms": 200, **ENDLESS_DRAWING}
        )
    assert (caught.value.status_code, caught.value.code) == (504, "timeout")
    assert server.ended("timeout") == before + 1


def test_the_routes_outlast_tritons_start_and_restart_and_drain_at_the_end(small_checkpoint):
    def status():
        with contextlib.suppress(ConnectionRefusedError):
            response, body = server.call("/v1/models")
            if response.status == 503:
                assert response.getheader("Retry-After")
                assert json.loads(body)["error"]["code"] == "unavailable"
            return response.status

    def health():
        return server.call("/health", Authorization="")[0].status

    server = OpenAIServer("--model", small_checkpoint, *FLAGS, "--api-key", "flag-key", key="flag-key")
    with contextlib.ExitStack() as stack:
        stack.callback(server.stop)
        assert wait_until(status, 120) == 503
        assert server.call("/")[0].status == 200
        assert health() == 503
        stack.enter_context(server)
        expected = files_in(server.sdk.images.generate(prompt="a cat", extra_body=QUICK))

        stream = endless_stream(server)
        server.stub("bagel_dit").kill()
        with pytest.raises(openai.APIError, match="dit"):
            list(stream)
        wait_until(lambda: status() == 503)
        assert health() == 503
        wait_until(lambda: health() == 200, START_S, "the restart")
        assert status() == 200

        dit = server.stub("bagel_dit")
        dit.suspend()  # briefly, so that the request is certain to be unfinished at the signal
        try:
            stream = server.chat("a cat", stream=True, modalities=["image"], **QUICK)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: status() == 503)
            assert health() == 503
        finally:
            dit.resume()
        pictures = [file_in(chunk.choices[0].delta.content) for chunk in stream if chunk.modality == "image"]
        assert pictures == expected
        assert server.process.wait(60) == 0
    assert "flag-key" not in server.log
