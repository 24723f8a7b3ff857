"""Triton exports its spans, and the coordinator ours, to a stand-in for a collector."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import tritonclient.grpc

from tests.support import routes
from tests.support.collector import ancestors
from tests.support.workload import CHAT, ENDLESS_PICTURE, THINKING_EDIT
from tests.system.openai.support import QUICK


def over_http(route):
    def call(server, inputs, headers):
        routes.post(server.http, f"/v2/models/{route}", routes.as_json(inputs), headers)

    return call


def over_grpc(server, inputs, headers):
    routes.grpc_infer(server, inputs, headers=headers)


def over_grpc_stream(server, inputs, headers):
    with tritonclient.grpc.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: None, stream_timeout=120, headers=headers)
        client.async_stream_infer("bagel_stream", routes.to_tensors(inputs))


ROUTES = {
    "http": (over_http("bagel/generate"), ["bagel_coordinator", "bagel"]),
    "grpc": (over_grpc, ["bagel_coordinator", "bagel"]),
    "sse": (over_http("bagel_stream/generate_stream"), ["bagel_stream"]),
    "grpc_stream": (over_grpc_stream, ["bagel_stream"]),
}


def traced(server, collector, inputs, route="sse"):
    return collector.trace(lambda headers: ROUTES[route][0](server, inputs, headers))


def named(spans, name):
    (span,) = [span for span in spans if span.name == name]
    return span


@pytest.mark.parametrize("route", ROUTES)
def test_a_trace_shows_the_work_of_both_stages_under_tritons_spans(server, collector, route):
    caller, spans = traced(server, collector, THINKING_EDIT, route)
    request, decode, denoise = (named(spans, name) for name in ("request", "ar decode", "dit denoise"))
    assert ancestors(request, spans) == [*ROUTES[route][1], "InferRequest", caller]
    jobs = [span for span in spans if span.parent == request.id]
    kinds = {"ar prefill", "ar decode", "dit encode vae", "dit encode vit", "dit denoise"}
    assert {job.name for job in jobs} == kinds
    assert all(request.start <= job.start < job.end <= request.end for job in jobs)
    assert named(spans, "dit encode vit").end <= decode.start < decode.end <= denoise.start
    assert (decode.attributes["decoded_tokens"], decode.events) == (4, ["first token"])
    assert denoise.attributes.items() >= {"width": 64, "num_inference_steps": 3, "outcome": "success"}.items()
    assert {span.resource["service.name"] for span in spans} == {"pictures"}
    assert f"request {request.attributes['request_id']}: image in" in server.log
    assert THINKING_EDIT["text_input"] not in repr(spans)


def test_a_failure_marks_the_request_with_its_code_alone(server, collector):
    _, spans = traced(server, collector, {**ENDLESS_PICTURE, "timeout_ms": 300})
    assert named(spans, "request").error == "timeout"
    server.wait_until_idle()


def test_requests_at_once_keep_their_own_spans_and_unsampled_ones_have_none(server, collector):
    before = sum(span.name == "request" for span in collector.spans)
    server.client.generate(**CHAT)

    def chat(tokens):
        return traced(server, collector, {**CHAT, "max_tokens": tokens}, ("http", "sse")[tokens % 2])[1]

    with ThreadPoolExecutor(8) as threads:
        for tokens, spans in enumerate(threads.map(chat, range(1, 17)), 1):
            assert named(spans, "ar decode").attributes["decoded_tokens"] == tokens
    assert Counter(span.name for span in collector.spans)["request"] == before + 16


def test_the_openai_port_passes_the_trace_and_the_request_id_on(server, collector):
    def draw(headers):
        headers = {**headers, "tracestate": "vendor=1", "X-Request-Id": "order-17"}
        server.sdk.images.generate(prompt="a cat", n=2, extra_body=QUICK, extra_headers=headers)

    caller, spans = collector.trace(draw)
    (request,) = [span for span in spans if span.name == "request"]
    assert request.attributes["request_id"] == "order-17"
    assert ancestors(request, spans) == ["bagel_stream", "InferRequest", caller]
    assert [span.name for span in spans if span.parent == request.id].count("dit denoise") == 2


@pytest.mark.parametrize("value", ["nonsense", "caf\xe9", "a\tb", "0" * 20_000])
def test_a_broken_trace_header_does_not_fail_the_request(server, value):
    body = {"prompt": "a cat", **QUICK}
    assert server.call("/v1/images/generations", body, traceparent=value, tracestate=value)[0].status == 200
