"""What the TensorRT-LLM engine does to keep a step short, and that none of it changes a result."""

import gc
import threading
import weakref
from unittest import mock

import pytest
import torch

from tests.support.engine_rig import Bench, stand_in_only
from tests.support.rig import Gate
from tests.support.server import wait_until
from triton_omni.ar.trtllm import handoff, kv_pool
from triton_omni.ar.trtllm.kv_pool import TrtllmKvPool
from triton_omni.jobs.messages import Finished, SamplingParams

pytestmark = stand_in_only

IDS = tuple(range(40, 68))  # the fifth token after them is the first of a new block


@pytest.fixture
def bench(library, tmp_path):
    with Bench(tmp_path, "trtllm") as bench:
        yield bench
        bench.assert_idle()


def spy(monkeypatch, owner, name):
    calls = mock.create_autospec(getattr(owner, name), side_effect=getattr(owner, name))
    monkeypatch.setattr(owner, name, calls)
    return calls


def sampled(count, stop_ids=(), seed=1):
    return SamplingParams(count, stop_ids, temperature=1.5, seed=seed)


def image(bench, tokens):
    return bench.as_image(torch.ones(bench.checkpoint.config.transformer.kv_shape(tokens)))


def hold_the_executor(bench):
    """Requests that arrive before the gate opens all enter the same step."""
    gate = Gate(bench.executor, "forward", lambda *_: True, 1)
    bench.callback(gate.open)
    bench.start((1,))
    gate.wait()
    return gate


def wait_for_arrivals(bench, count):
    wait_until(lambda: bench.executor._arrivals.qsize() == count)


@pytest.mark.parametrize(("foresees_length", "passes"), [(True, [5, 6, 6]), (False, [6, 6, 6])])
def test_overlap_changes_no_byte_and_its_extra_pass_is_never_published(
    library, tmp_path, monkeypatch, foresees_length, passes
):
    def outcomes(overlaps):
        """Of jobs that end with their fifth token: by length, at `end_id`, and at another stop token."""
        (folder := tmp_path / str(overlaps)).mkdir()
        with Bench(
            folder, "trtllm", {"foresees_length": foresees_length}, async_scheduling=overlaps
        ) as bench:
            stop = bench.finish(IDS, sampled(5)).tokens[-1]
            forward = spy(monkeypatch, bench.executor, "forward")
            for decoding in sampled(5), sampled(9, (stop,)), sampled(9, (383, stop)):
                forward.reset_mock()
                job = bench.finish(IDS, decoding, publish=True)
                assert job.ending().ticket.tokens == len(IDS) + 4
                yield forward.call_count, (job.tokens, bench.kv(job).numpy().tobytes())
            bench.assert_idle()

    (plain_passes, expected), (overlapped_passes, found) = (
        map(list, zip(*outcomes(overlaps), strict=True)) for overlaps in (False, True)
    )
    assert (plain_passes, overlapped_passes) == ([5, 5, 5], passes)
    assert found == expected == expected[:1] * 3


def test_the_extra_pass_fits_in_a_pool_that_the_job_fills(library, tmp_path):
    with Bench(
        tmp_path, "trtllm", {"foresees_length": False, "memory_blocks": 3}, kv_cache_tokens=63
    ) as bench:
        assert bench.executor.pool.size == 2
        assert bench.finish(range(60), SamplingParams(4), publish=True).ending().ticket.tokens == 63
        bench.assert_idle()


@pytest.mark.parametrize(
    ("stop_ids", "end_id", "stop_words"), [((), -1, None), ((7,), 7, None), ((7, 8), 7, [8])]
)
def test_only_a_second_stop_token_is_a_stop_word(bench, monkeypatch, stop_ids, end_id, stop_words):
    enqueue = spy(monkeypatch, bench.executor, "enqueue")
    bench.finish(IDS, SamplingParams(2, stop_ids))
    parameters = enqueue.call_args.args[0].parameters
    assert (parameters.end_id, parameters.stop_token_ids) == (end_id, stop_words)


def test_a_steps_rows_are_sampled_together_and_each_as_if_alone(bench, monkeypatch):
    decodings = [sampled(2, seed=1), SamplingParams(4), sampled(4, seed=2), sampled(3, seed=3)]
    alone = [bench.finish(IDS, decoding).tokens for decoding in decodings]
    sample_step, gate = spy(monkeypatch, handoff, "sample_step"), hold_the_executor(bench)
    together = [bench.start(IDS, decoding) for decoding in decodings]
    wait_for_arrivals(bench, 4)
    gate.open()
    assert [job.ending() and job.tokens for job in together] == alone
    assert [len(call.args[0]) for call in sample_step.call_args_list] == [3, 3, 2, 1]


class Device:
    """Stands in for the copies to a GPU, and knows which of them are still alive."""

    def __init__(self):
        self.threads, self._copies = set(), []

    def upload(self, span, device):
        self.threads.add(threading.current_thread())
        self._copies.append(weakref.ref(copy := span.clone()))
        return copy

    def holds(self, span):
        return any(copy() is span for copy in self._copies)

    @property
    def tokens(self):
        return sum(kv.shape[3] for copy in self._copies if (kv := copy()) is not None)


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(kv_pool, "upload_aside", (device := Device()).upload)
    gc.disable()  # memory must come back without a collection
    yield device
    gc.enable()


def test_prefixes_go_to_the_device_ahead_of_the_executor_as_far_as_there_is_room(
    library, tmp_path, monkeypatch, device
):
    written, write = [], TrtllmKvPool.write

    def note_and_write(pool, blocks, spans, shift):
        written.extend(map(device.holds, spans))
        write(pool, blocks, spans, shift)

    monkeypatch.setattr(TrtllmKvPool, "write", note_and_write)
    monkeypatch.setattr("triton_omni.ar.trtllm.limits._UPLOADED_TOKENS", 100)
    with Bench(tmp_path, "trtllm") as bench:
        prefix, gate = image(bench, 50), hold_the_executor(bench)
        jobs = [bench.start((1,), SamplingParams(3), prefix=prefix, publish=True) for _ in range(3)]
        wait_for_arrivals(bench, 3)
        assert device.tokens == 100
        gate.open()
        assert len({bench.kv(job, prefix).numpy().tobytes() for job in jobs}) == 1
        assert sorted(written) == [False, True, True]

        running = bench.start((1,), SamplingParams(4000), prefix=prefix)
        wait_until(lambda: running.tokens)
        wait_until(lambda: device.tokens == 0)
        assert written[-1] and not running.ended
        assert not device.threads & {bench.executor._thread, bench.engine._thread}


def test_a_job_that_fails_before_its_prefix_is_written_frees_the_device(bench, device):
    bench.executor.habits = type(bench.executor.habits)(asks_for_prefix=False)
    assert "missing KV" in bench.start((1,), prefix=image(bench, 50)).error_text()
    wait_until(lambda: device.threads and device.tokens == 0)


def test_a_prefix_for_which_the_device_has_no_memory_still_runs(bench, monkeypatch):
    monkeypatch.setattr(kv_pool, "upload_aside", mock.Mock(side_effect=torch.OutOfMemoryError))
    assert isinstance(bench.start((1,), prefix=image(bench, 50)).ending(), Finished)
