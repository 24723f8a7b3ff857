"""The DiT stage keeps its own spans on its device, and copies on threads other than the one that computes."""

import itertools
import weakref

import pytest
import torch
from msgspec.structs import replace

from tests.integration.coordinator.test_isolation import with_blob, with_layout
from tests.integration.coordinator.test_rules import DAMAGE
from tests.support import jobs
from tests.support.rig import Started, join_transfers
from tests.support.server import wait_until
from tests.support.small import TOKEN_BYTES
from tests.support.workload import CHAT, EDIT, RED, WIDE
from triton_omni.dit import scheduler, stage, stopwatch, work
from triton_omni.jobs.messages import Finished, ImageSpanJob
from triton_omni.kv.mooncake.client import Unavailable
from triton_omni.kv.mooncake.retrier import Retrier

SPAN_TOKENS = 4 + 2  # a ViT span of 28x28 pixels
_ids = itertools.count()


def header(rig, timeout_s):
    name = f"dit-{next(_ids)}"
    return {"id": name, "request_id": name, "timeout_s": timeout_s, "publish_key": rig.store.open_key()}


def span_job(rig, prefix=(), shade=0, timeout_s=3600):
    pixels = rig.store.put(rig.store.open_key(), bytes([shade]) * 3 * 28 * 28)
    return ImageSpanJob(**header(rig, timeout_s), prefix=prefix, pixels=pixels, size=(28, 28), noise=None)


def picture_job(rig, prefix=(), timeout_s=3600):
    fields = header(rig, timeout_s)
    return jobs.picture_job(fields.pop("publish_key"), prefix, time_points=3, **fields)


def span(rig, prefix=(), shade=0):
    return Started(rig.dit, span_job(rig, prefix, shade)).ending().ticket


def draw(rig, *prefix):
    """The picture's checksum, or the failure."""
    ending = Started(rig.dit, picture_job(rig, prefix)).ending()
    return ending.outputs["pixels"].checksum if isinstance(ending, Finished) else str(ending.failure.error)


def loads(rig):
    return rig.metrics.values["kv_transfers_total:load"]


def settle(rig):
    """Return once the scheduler has acted on all that it has been told."""
    for _ in range(2):  # the second is read after the round that ended the first
        assert Started(rig.dit, picture_job(rig, timeout_s=0)).error_text().startswith("timeout")


# Resident spans


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_bytes_are_the_same_whether_spans_are_resident_or_loaded(make_rig, dtype):
    edit = {**EDIT, "images": [WIDE, RED], "think": True, "max_tokens": 3}
    rigs = [make_rig(dtype=dtype, resident_tokens=tokens) for tokens in (0, 30, 1000)]
    assert len({rig.answer(edit) for rig in rigs}) == 1
    assert loads(rigs[0]) > loads(rigs[1]) > loads(rigs[2])


def test_a_trimmed_ticket_gets_only_its_share_of_a_resident_span(make_rig):
    loading, keeping = make_rig(resident_tokens=0), make_rig()
    assert draw(keeping, span(keeping).trimmed(3)) == draw(loading, span(loading).trimmed(3))
    assert (loads(keeping), loads(loading)) == (0, 1)


def test_the_least_recently_used_span_is_evicted_and_then_loaded(make_rig):
    rig = make_rig(resident_tokens=2 * SPAN_TOKENS)
    first, second = span(rig, shade=1), span(rig, shade=2)
    expected = {ticket: draw(rig, ticket) for ticket in (second, first)}
    span(rig, shade=3)
    assert (draw(rig, first), loads(rig)) == (expected[first], 0)
    assert (draw(rig, second), loads(rig)) == (expected[second], 1)


def test_resident_spans_take_no_more_memory_than_their_budget(make_rig):
    rig, prefix = make_rig(resident_tokens=3 * SPAN_TOKENS + 1), ()
    for _ in range(5):
        prefix += (span(rig, prefix),)
    too_large = replace(
        span_job(rig), size=(70, 70), pixels=rig.store.put(rig.store.open_key(), bytes(3 * 70 * 70))
    )
    assert Started(rig.dit, too_large).ending().ticket.tokens > 3 * SPAN_TOKENS + 1
    held = [kv.untyped_storage().nbytes() for _, kv in rig.dit._spans._resident.values()]
    assert held == [SPAN_TOKENS * TOKEN_BYTES] * 3


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_evicted_span_whose_entry_is_damaged_fails_by_name(make_rig, damage):
    rig = make_rig(resident_tokens=SPAN_TOKENS)
    expected = draw(rig, ticket := span(rig))
    DAMAGE[damage](rig.store._path(ticket.blob.key))
    assert draw(rig, ticket) == expected
    span(rig, shade=1)
    assert draw(rig, ticket).startswith(f"stage_failed: dit: {damage} KV")


def test_an_altered_ticket_gets_no_resident_span(rig):
    first, other = span(rig), span(rig, shade=1)
    second = span(rig, (first,))
    for reason, prefix in [
        ("missing KV", [with_blob(first, key="0" * 32)]),
        ("short KV", [with_blob(first, size=1)]),
        ("corrupt KV", [with_blob(first, checksum=other.blob.checksum)]),
        ("corrupt KV", [with_layout(first, next_position=7)]),
        ("corrupt KV", [other, with_layout(second, parent=other.blob.checksum)]),
        ("foreign KV", [with_layout(first, model="other/bfloat16")]),
        ("foreign KV", [second]),
        ("foreign KV", [other, second]),
        ("malformed KV", [first.trimmed(0)]),
        ("malformed KV", [first.trimmed(SPAN_TOKENS + 1)]),
    ]:
        assert draw(rig, *prefix).startswith(f"stage_failed: dit: {reason}"), prefix


def test_a_span_whose_save_fails_gets_no_ticket_and_is_not_kept(rig):
    rig.store.release((job := span_job(rig)).publish_key)
    assert Started(rig.dit, job).error_text().startswith("stage_failed: dit: missing KV")
    assert not rig.dit._spans._resident


# Copies

COPIES = {
    "a span's load": (span_job, "get"),
    "a span's save": (span_job, "put"),
    "a picture's load": (picture_job, "get"),
    "a picture's save": (picture_job, "put"),
}


@pytest.fixture
def clock(monkeypatch):
    """The stage's own, which stands still until a test sets `now`."""

    class Clock:
        now = 0
        monotonic = perf_counter = staticmethod(lambda: Clock.now)

    monkeypatch.setattr(stage, "time", Clock)
    monkeypatch.setattr(stopwatch, "time", Clock)
    return Clock


def stuck_in(rig, copy, **options):
    make, method = COPIES[copy]
    job = make(rig, (rig.text(range(5), publish=True).ending().ticket,), **options)
    gate = rig.gate(rig.store, method)
    started = Started(rig.dit, job)
    gate.wait()
    return started, gate


@pytest.mark.parametrize("copy", COPIES)
def test_a_stuck_copy_stalls_no_other_job(rig, copy):
    expected = draw(rig, span(rig))
    stuck, gate = stuck_in(rig, copy)
    assert draw(rig, span(rig)) == expected
    assert not stuck.ended
    gate.open()
    assert isinstance(stuck.ending(), Finished)


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("end", ["abort", "deadline", "close"])
def test_a_job_ends_during_a_stuck_copy_whose_late_result_is_ignored(rig, monkeypatch, clock, copy, end):
    monkeypatch.setattr(stage, "_LONGEST_WAIT_S", 3600)  # so that only the deadline can wake it
    stuck, gate = stuck_in(rig, copy, timeout_s=0.05 if end == "deadline" else 3600)
    if end == "abort":
        rig.dit.abort(stuck.id)
    elif end == "deadline":
        clock.now = 1
    else:
        rig.dit.close()
    assert stuck.error_text().startswith("timeout" if end == "deadline" else "cancelled")
    heard = list(stuck.events)
    gate.open()
    join_transfers()
    if end != "close":
        assert span(rig)
        wait_until(lambda: not rig.dit._tasks)
    assert stuck.events == heard


def test_copies_and_endings_do_not_wait_for_another_jobs_turn(rig):
    saving, save = stuck_in(rig, "a span's save")
    turn = rig.gate(rig.dit, "_step")
    computing = Started(rig.dit, picture_job(rig))
    turn.wait()
    save.open()
    assert saving.ending().ticket
    stuck_in_load = rig.gate(rig.store, "get")
    Started(rig.dit, span_job(rig))
    stuck_in_load.wait()
    rig.dit.abort(computing.id)
    assert computing.error_text().startswith("cancelled")


@pytest.mark.parametrize(("make", "room"), [(span_job, scheduler.STARTED_JOBS), (picture_job, 2)])
def test_only_jobs_that_have_room_load_and_an_aborted_copy_keeps_its_room(rig, monkeypatch, make, room):
    monkeypatch.setattr(scheduler, "HELD_TOKENS", 2 * (SPAN_TOKENS + 1))
    prefix = (span(rig),)
    gate = rig.gate(rig.dit._spans, "load", count=100)
    first, *others = (Started(rig.dit, make(rig, prefix)) for _ in range(8))
    gate.wait(room)
    rig.dit.abort(first.id)
    settle(rig)
    assert (
        sum(job.phase is scheduler.Phase.LOADING for job in rig.dit._scheduler._jobs.values())
        == gate.held
        == room
    )
    gate.open()
    assert all(isinstance(job.ending(), Finished) for job in others)


@pytest.mark.parametrize("make", [span_job, picture_job])
def test_a_job_that_is_being_saved_holds_neither_its_prefix_nor_its_context(rig, monkeypatch, make):
    make_branch_kvs, tensors = work.make_branch_kvs, []

    def watched(model, prefixes, patches):
        contexts = make_branch_kvs(model, prefixes, patches)
        tensors.extend(map(weakref.ref, (prefixes[0][0][0], contexts[0].cache)))
        return contexts

    monkeypatch.setattr(work, "make_branch_kvs", watched)
    stuck_in(rig, "a span's save" if make is span_job else "a picture's save")
    wait_until(lambda: [tensor() is None for tensor in tensors] == [True, True], 5)


def test_a_span_is_saved_only_once_the_device_has_computed_it(rig, monkeypatch):
    order = []

    class Queued:
        def __init__(self, device):
            order.append("queued")

        def wait(self):
            order.append("computed")

    monkeypatch.setattr(work, "DeviceEvent", Queued)
    rig.gate(rig.dit._model.vit, "forward", lambda *_: order.append("begun"))
    rig.gate(rig.dit._spans, "publish", lambda *_: order.append("saved"))
    assert torch.isfinite(rig.spans.load((span(rig),))[0]).all()
    assert order == ["begun", "queued", "computed", "saved"]


@pytest.mark.parametrize("copy", COPIES)
def test_a_copys_time_counts_as_transfer_and_not_as_queueing(rig, clock, copy):
    stuck, gate = stuck_in(rig, copy)
    turn = rig.gate(rig.dit, "_step")
    computing = Started(rig.dit, picture_job(rig))
    turn.wait()
    waiting = Started(rig.dit, picture_job(rig))
    wait_until(lambda: (task := rig.dit._tasks.get(waiting.id)) and task.turns)
    clock.now = 1000
    turn.open()
    gate.open()
    seconds = [job.ending().seconds for job in (stuck, computing, waiting)]
    assert [(each["transfer"] // 1000, each["queue"]) for each in seconds] == [(1, 0), (0, 0), (0, 1000)]


def test_the_dit_queue_reads_zero_after_a_job_of_one_step(rig):
    assert rig.answer({**CHAT, "images": EDIT["images"]}).text
    wait_until(lambda: rig.metrics.values["requests_waiting:dit"] == 0, 10)


def test_cancelled_jobs_do_not_keep_the_stage_waiting_for_a_store_that_retries(rig, monkeypatch):
    """Mooncake cannot tell a released key from a master that has restarted."""
    put, tried, retrier = rig.store.put, set(), Retrier(3600)
    jobs = [span_job(rig) for _ in range(scheduler.STARTED_JOBS)]

    def attempt(key, *parts, **label):
        if key in [job.publish_key for job in jobs]:
            tried.add(key)
            raise Unavailable("no open key")
        return put(key, *parts, **label)

    monkeypatch.setattr("triton_omni.kv.mooncake.retrier._LONGEST_S", 3600)
    monkeypatch.setattr(rig.store, "put", lambda *x, **y: retrier.run(0, lambda: attempt(*x, **y)))
    started = [Started(rig.dit, job) for job in jobs]
    wait_until(lambda: len(tried) == len(jobs))
    for job in started:
        rig.dit.abort(job.id)
    assert span(rig)
