"""The TensorRT-LLM engine when the library, the connector or the store misbehaves."""

import dataclasses
import threading

import pytest
import torch

from tests.support.engine_rig import Bench, stand_in_only
from tests.support.rig import Gate
from tests.support.server import wait_until
from triton_omni.api.errors import StageFailed
from triton_omni.ar.trtllm import handoff
from triton_omni.ar.trtllm.job_runner import ExecutorHung
from triton_omni.ar.trtllm.kv_pool import TrtllmKvPool
from triton_omni.jobs.messages import Finished, SamplingParams

pytestmark = stand_in_only


@pytest.fixture
def bench(library, tmp_path):
    with Bench(tmp_path, "trtllm") as bench:
        yield bench


def image(bench, value=1.0):
    return bench.as_image(torch.full(bench.checkpoint.config.transformer.kv_shape(70), value))


def shorten(bench, **timeouts):
    bench.engine._parts = dataclasses.replace(bench.engine._parts, **timeouts)


def broken(*_):
    raise RuntimeError("out of memory")


def assert_recovers(bench):
    bench.finish((1, 2), SamplingParams(2), prefix=image(bench), publish=True)
    bench.assert_idle()


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        ("asks_for_prefix", "missing KV: the engine ran the job without its prefix"),
        ("heeds_salt", "foreign KV: the engine reused 64 tokens of another request"),
        ("runs_logits_processors", "the engine chose a token without the request's temperature and seed"),
        ("lends_logits", "the engine chose a token without the request's temperature and seed"),
    ],
)
def test_no_token_is_released_unless_it_was_made_as_asked(bench, habit, message):
    bench.executor.habits = bench.executor.pool._habits = dataclasses.replace(
        bench.executor.habits, **{habit: False}
    )
    bench.start((1,), SamplingParams(3), prefix=image(bench, 2.0)).ending()
    job = bench.start((1,), SamplingParams(3, temperature=100), prefix=image(bench))
    assert job.error_text().startswith(f"stage_failed: ar: {message}")
    assert job.tokens == []
    bench.assert_idle()


def test_a_finished_generation_without_a_receipt_makes_no_ticket(bench):
    bench.executor.habits = dataclasses.replace(bench.executor.habits, reports_finished=False)
    shorten(bench, transfer_timeout_s=0.1)
    job = bench.start((1, 2), SamplingParams(3), publish=True)
    assert "gave no receipt" in job.error_text()
    assert len(job.tokens) == 3
    assert bench.metrics.values["kv_transfer_failures_total:save"] == 1
    assert [path.stat().st_size for path in bench.folder.iterdir()] == [0]


def test_a_receipt_for_other_tokens_makes_no_ticket(bench, monkeypatch):
    extract = handoff.Handoff.extract
    monkeypatch.setattr(handoff.Handoff, "extract", lambda *given: extract(*given[:3], given[3][:-1]))
    assert "receipt is for other tokens" in bench.start((1, 2), SamplingParams(3), publish=True).error_text()


def test_the_job_waits_for_a_receipt_that_comes_after_the_last_response(bench):
    gate = Gate(bench.executor.scheduler, "request_finished", lambda *_: True, 1)
    bench.callback(gate.open)
    job = bench.start((1, 2), SamplingParams(3), publish=True)
    wait_until(lambda: len(job.tokens) == 3 and gate.held)
    assert not job.ended
    gate.open()
    assert job.ending().ticket.tokens == 4


@pytest.mark.parametrize(
    ("owner", "name"), [(TrtllmKvPool, "write"), (TrtllmKvPool, "read"), (handoff, "sample_step")]
)
def test_our_exception_fails_one_job_and_never_reaches_the_executor(bench, monkeypatch, owner, name):
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, broken)
        neighbour = bench.start((3,), SamplingParams(20))
        job = bench.start((1,), SamplingParams(2, temperature=1), prefix=image(bench), publish=True)
        assert job.error_text() == "stage_failed: ar: RuntimeError: out of memory"
        assert isinstance(neighbour.ending(), Finished)
    assert_recovers(bench)


def test_the_receipt_of_a_failed_request_makes_no_ticket(library, tmp_path, monkeypatch):
    with Bench(tmp_path, "trtllm", async_scheduling=False) as bench:
        with monkeypatch.context() as patch:
            patch.setattr(bench.executor, "forward", broken)
            assert "out of memory" in bench.start(range(9), publish=True).error_text()
        assert bench.metrics.values["kv_transfers_total:save"] == 0
        assert_recovers(bench)


def test_with_overlap_a_failed_step_ends_the_engines_thread_without_a_wait_for_silence(bench, monkeypatch):
    crashes = []
    monkeypatch.setattr(threading, "excepthook", lambda crash: crashes.append(crash.exc_type))
    monkeypatch.setattr(bench.executor, "forward", broken)
    assert "out of memory" in bench.start(range(9), publish=True).error_text()
    assert bench.metrics.values["kv_transfers_total:save"] == 0
    assert wait_until(lambda: bench.executor.death and crashes) == [ExecutorHung]
    assert bench.start((1,)).error_text() == "stage_failed: ar: the engine has stopped"


def test_an_answer_that_the_library_cuts_short_is_a_failure(bench):
    bench.engine._parts.client._llm._max_seq_len = 5
    assert "stopped after 3 of 8 tokens" in bench.start((1, 2), SamplingParams(8)).error_text()


def test_a_request_that_is_aborted_in_the_librarys_queue_gets_no_callback_and_leaks_nothing(bench):
    gate = Gate(bench.executor, "forward", lambda *_: True, 1)
    bench.callback(gate.open)
    bench.start((1,))
    gate.wait()
    job = bench.start((1,), prefix=image(bench), publish=True)
    wait_until(lambda: not bench.executor._arrivals.empty())
    bench.engine.abort(job.id)
    assert job.error_text().startswith("cancelled: ")
    gate.open()
    assert_recovers(bench)
    assert bench.engine._parts.client._handoffs._open == {}


@pytest.mark.parametrize(("method", "direction"), [("load", "load"), ("publish", "save")])
def test_a_copy_that_is_stuck_fails_its_job(bench, monkeypatch, method, direction):
    prefix, released = image(bench), threading.Event()
    bench.callback(released.set)
    bench.executor.habits = dataclasses.replace(bench.executor.habits, responds_first=False)
    monkeypatch.setattr(bench.spans, method, lambda *_, **__: released.wait())
    shorten(bench, transfer_timeout_s=0.1)
    job = bench.start((1,), prefix=prefix if method == "load" else (), publish=True)
    assert job.error_text().startswith(f"stage_failed: ar: a KV {direction} took over")
    assert bench.metrics.values[f"kv_transfer_failures_total:{direction}"] == 1
    shorten(bench, transfer_timeout_s=30)
    monkeypatch.undo()
    assert_recovers(bench)


def test_a_dead_executor_ends_every_job_and_the_engines_thread(bench, monkeypatch):
    crashes = []
    monkeypatch.setattr(threading, "excepthook", lambda crash: crashes.append(crash.exc_type))
    monkeypatch.setattr(bench.executor, "iterate", broken)
    shorten(bench, silence_timeout_s=0.5)
    for job in [bench.start((1,), SamplingParams(4000)) for _ in range(2)]:
        assert job.error_text().startswith("stage_failed: ar: ")
    assert "TensorRT-LLM sent nothing" in bench.jobs[0].error_text()
    assert wait_until(lambda: crashes) == [ExecutorHung]
    assert bench.start((1,)).error_text() == "stage_failed: ar: the engine has stopped"
    assert bench.gauges() == (0, 0)


def test_a_dead_executor_is_noticed_though_every_job_gives_up_first(bench, monkeypatch):
    crashes = []
    monkeypatch.setattr(threading, "excepthook", lambda crash: crashes.append(crash.exc_type))
    monkeypatch.setattr(bench.executor, "iterate", broken)
    shorten(bench, silence_timeout_s=1)
    endings = [bench.start((1,), timeout_s=0.3).error_text() for _ in range(8)]
    assert any("TensorRT-LLM sent nothing" in message for message in endings), endings
    assert wait_until(lambda: crashes) == [ExecutorHung]


def test_the_librarys_records_of_ended_requests_are_dropped(bench):
    bench.executor.habits = dataclasses.replace(bench.executor.habits, reports_aborted=False)
    for _ in range(10):
        aborted = bench.start((1,), SamplingParams(1000))
        wait_until(lambda: aborted.tokens)  # noqa: B023
        bench.engine.abort(aborted.id)
        for job in [bench.start((1,)) for _ in range(9)]:
            job.ending()
    bench.assert_idle()
    bench.finish((1,))
    assert len(bench.executor.records) == 1


def test_a_library_that_keeps_its_records_elsewhere_still_serves(library, tmp_path):
    with Bench(tmp_path, "trtllm", {"shows_records": False}) as bench:
        assert_recovers(bench)


def test_an_idle_executor_is_not_silent(bench):
    bench.finish((1,), SamplingParams(2))
    assert bench.engine._parts.client.silent_s == 0


@pytest.mark.parametrize("blocks", [[0], [0, -1], [0, 10_000]])
def test_blocks_that_do_not_hold_the_span_are_never_indexed(bench, blocks):
    with pytest.raises(StageFailed, match="short KV"):
        bench.engine._parts.client.pool.read(blocks, range(40), 0)
