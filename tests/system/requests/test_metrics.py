"""Our series on Triton's metrics port, and the request id in the log."""

from tests.integration.coordinator.test_span_cache import cached
from tests.support import routes
from tests.support.calls import STREAMS, Call
from tests.support.server import IDLE_GAUGES, wait_until
from tests.support.small import TOKEN_BYTES
from tests.support.workload import CHAT, EDIT, LONG_CHAT, PICTURE


def changes(server, action):
    before = server.metrics()
    action()
    server.wait_until_idle()
    after = server.metrics().items()
    return {name: value - before.get(name, 0) for name, value in after if value != before.get(name, 0)}


def test_gauges_and_counters_exist_and_read_zero_from_the_start(tight_server):
    outcomes = ["success", "invalid_argument", "overloaded", "timeout", "stage_failed", "cancelled"]
    modalities = ["image", "text", "interleaved"]
    copies = ["kv_transfers_total", "kv_transfer_bytes_total", "kv_transfer_failures_total"]
    expected = [
        *IDLE_GAUGES,
        *(f'requests_waiting{{stage="{stage}"}}' for stage in ("store", "ar", "dit")),
        *(f'requests_total{{modality="{m}",outcome="{o}"}}' for m in modalities for o in outcomes),
        *(f'{name}{{direction="{direction}"}}' for name in copies for direction in ("load", "save")),
        "stale_completions_total",
        "preemptions_total",
        "cache_hits_total",
        "log_lines_dropped_total",
        "span_cache_bytes",
    ]
    assert tight_server.first_metrics == dict.fromkeys(expected, 0)


def test_an_edit_is_counted_span_by_span_and_loads_no_more_than_it_saves(tight_server):
    answered = []
    changed = changes(tight_server, lambda: answered.append(tight_server.client.generate(**EDIT)))
    vae, vit, prompt, _ = [span["tokens"] for span in answered[0].info["spans"]]
    # Each span is loaded once, by the stage that did not compute it, however many branches share it.
    kv_bytes = (vae + vit + 2 * prompt) * TOKEN_BYTES
    assert {name: value for name, value in changed.items() if "latency" not in name} == {
        'requests_total{modality="image",outcome="success"}': 1,
        'kv_transfers_total{direction="save"}': 4,
        'kv_transfers_total{direction="load"}': 4,
        'kv_transfer_bytes_total{direction="save"}': kv_bytes,
        'kv_transfer_bytes_total{direction="load"}': kv_bytes,
    }
    for phase, milliseconds in answered[0].info["timings_ms"].items():
        assert changed.get(f'stage_latency_seconds_count{{stage="{phase}"}}', 0) == bool(milliseconds)
        assert (
            abs(changed.get(f'stage_latency_seconds_sum{{stage="{phase}"}}', 0) - milliseconds / 1000) < 1e-6
        )


def test_each_failure_is_counted_once_under_its_code(tight_server):
    def fail():
        for route in ("http", STREAMS[0]):
            Call(tight_server, route, {**CHAT, "max_tokens": 0}).error()  # refused before the coordinator
            Call(tight_server, route, {**PICTURE, "kv_transfer_token": "a b"}).error()  # and by it
            Call(tight_server, route, {**LONG_CHAT, "timeout_ms": 50}).error()

    assert changes(tight_server, fail) == {
        'requests_total{modality="text",outcome="invalid_argument"}': 2,
        'requests_total{modality="image",outcome="invalid_argument"}': 2,
        'requests_total{modality="text",outcome="timeout"}': 2,
    }


def test_every_ending_is_logged_with_the_request_id(tight_server):
    for name, inputs, ending in [
        ("order-1", CHAT, "text in "),
        ("order-2", {**CHAT, "max_tokens": 0}, "invalid_argument: max_tokens"),
        ("order-3", {**LONG_CHAT, "timeout_ms": 50}, "timeout: "),
    ]:
        routes.infer(tight_server, inputs, id=name)
        wait_until(lambda line=f"request {name}: {ending}": line in tight_server.log, what=name)


def test_a_server_counts_its_hits_and_its_cache_apart_from_leases(small_server, uncached):
    edit = {**EDIT, "cache_salt": "a server's"}
    before = small_server.metrics()["cache_hits_total"]
    for route, hit in ("http", False), ("grpc_stream", True):
        call = Call(small_server, route, edit)
        assert (call.result(), cached(call.info)) == (uncached(edit), [hit] * 4)
    assert call.info["cached_tokens"] == call.info["usage"]["prompt_tokens"]
    small_server.wait_until_idle()
    metrics = small_server.metrics()
    assert (metrics["cache_hits_total"] - before, metrics["kv_leased_bytes"]) == (4, 0)
    assert metrics["span_cache_bytes"] > 0
