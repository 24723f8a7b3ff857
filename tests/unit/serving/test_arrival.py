import asyncio
import time

from triton_omni.serving.openai.http.arrival import noting_arrivals


def test_a_route_is_told_the_time_the_id_and_the_trace_headers_as_one_value_each():
    async def route(scope, receive, send):
        arrivals.append(scope["state"]["arrival"])

    headers = [(b"x-request-id", b"a"), (b"tracestate", b"b=1"), (b"tracestate", b"c=2"), (b"cookie", b"d")]
    arrivals, before = [], time.monotonic()
    asyncio.run(noting_arrivals(route)({"type": "http", "headers": headers}, None, None))
    assert before <= arrivals[0].time <= time.monotonic()
    assert (arrivals[0].request_id, arrivals[0].trace) == ("a", (("tracestate", "b=1,c=2"),))
