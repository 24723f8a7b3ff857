"""A stand-in for an OpenTelemetry collector: it keeps what is posted to it as OTLP over HTTP."""

import base64
import contextlib
import http.server
import json
import secrets
import threading
from typing import NamedTuple

from google.protobuf.json_format import MessageToDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import wait_until


class Span(NamedTuple):
    name: str
    trace: str
    id: str
    parent: str
    start: int
    end: int
    attributes: dict
    resource: dict
    events: list
    error: str | None


class Collector(http.server.ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.spans = []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def triton_flags(self, rate=0):
        """At rate 0, Triton traces only the requests that bring a `traceparent`."""
        url = f"http://127.0.0.1:{self.server_port}/v1/traces"
        options = (f"url={url}", "bsp_schedule_delay=100", "resource=service.name=pictures")
        general = ("mode=opentelemetry", "level=TIMESTAMPS", f"rate={rate}")
        return [f"--trace-config={each}" for each in (*general, *(f"opentelemetry,{o}" for o in options))]

    def trace(self, call, requests=1):
        """Run `call(headers)`. Return the id of the caller's span, and the trace's spans.

        Triton's gRPC port now and then misses a `traceparent`. The whole call is then repeated.
        """

        def has_one_for_each_request(name):
            return [span.name for span in self._spans_of(trace)].count(name) == requests

        for _ in range(3):
            trace, caller = secrets.token_hex(16), secrets.token_hex(8)
            call({"traceparent": f"00-{trace}-{caller}-01"})
            with contextlib.suppress(AssertionError):
                wait_until(lambda: has_one_for_each_request("InferRequest"), 10)
                break
        wait_until(
            lambda: all(map(has_one_for_each_request, ("InferRequest", "request"))), what="a whole trace"
        )
        return caller, self._spans_of(trace)

    def _spans_of(self, trace):
        return [span for span in self.spans if span.trace == trace]


def ancestors(span, spans):
    parent = next((each for each in spans if each.id == span.parent), None)
    return [parent.name, *ancestors(parent, spans)] if parent else [span.parent]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if "json" in self.headers["Content-Type"]:
            export, as_hex = json.loads(body), str
        else:
            export = MessageToDict(ExportTraceServiceRequest.FromString(body), use_integers_for_enums=True)
            as_hex = lambda text: base64.b64decode(text).hex()  # noqa: E731
        self.server.spans += [
            _span(span, source["resource"], as_hex)
            for source in export["resourceSpans"]
            for scope in source["scopeSpans"]
            for span in scope["spans"]
        ]
        with contextlib.suppress(OSError):
            self.send_response(200)
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *arguments):
        pass


def _span(span, resource, as_hex):
    status = span.get("status", {})
    return Span(
        span["name"],
        *(as_hex(span.get(key, "")) for key in ("traceId", "spanId", "parentSpanId")),
        *(int(span[key]) for key in ("startTimeUnixNano", "endTimeUnixNano")),
        _attributes(span),
        _attributes(resource),
        [event["name"] for event in span.get("events", ())],
        status.get("message") if status.get("code") == 2 else None,
    )


def _attributes(holder):
    return {
        each["key"].removeprefix("triton_omni."): int(value) if kind == "intValue" else value
        for each in holder.get("attributes", ())
        for kind, value in each["value"].items()
    }
