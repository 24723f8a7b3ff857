"""With shared weights, KV stays on the device. The hand-off's rules run on this tier in `test_rules`."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tests.integration.coordinator.test_isolation import with_blob, with_layout
from tests.integration.coordinator.test_rules import DAMAGE
from tests.support import reference, small, workload
from tests.support.calls import Bytes
from tests.support.held_store import Hold, failure
from tests.support.rig import Readings, join_transfers
from tests.support.server import wait_until
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.kv import device_tier
from triton_omni.kv.device_tier import DeviceTier
from triton_omni.kv.store import SharedMemoryStore, store_full
from triton_omni.settings import Settings

TOKENS = 30  # in a span; the tier has room for four, and writes back all but two


class Site:
    def __init__(self, checkpoint, folder):
        self.folder, self.store, self.metrics = folder, SharedMemoryStore(folder), Readings()
        how = Checkpoint(checkpoint), Settings(dtype="float32"), self.metrics, torch.device("cpu")
        self.tier = DeviceTier(self.store, *how, 4 * TOKENS, write_back=True)
        self.kv = {}

    def publish(self, prefix=(), tokens=TOKENS, settle=True):
        kv = torch.randn(small.CONFIG.transformer.kv_shape(tokens))
        ticket = self.tier.publish(self.store.open_key(), prefix, kv.clone(), tokens)
        self.kv[ticket] = kv
        if settle:
            join_transfers()
        return ticket

    def is_intact(self, ticket):
        return torch.equal(self.tier.load((ticket,))[0], self.kv[ticket])

    def copies(self, direction):
        return self.metrics.values[f"kv_transfers_total:{direction}"]

    def resident_bytes(self):
        return sum(kv.untyped_storage().nbytes() for _, kv in list(self.tier._resident.values()))


@pytest.fixture
def site(small_checkpoint, tmp_path):
    yield Site(small_checkpoint, tmp_path)
    join_transfers()


@pytest.mark.parametrize("name", ["edit_think", "describe"])
def test_a_request_moves_no_kv_through_the_host_and_gives_the_reference_result(make_rig, name):
    rig = make_rig(reference.CHECKPOINT, share_weights=True)
    reference.assert_matches(name, rig.start(reference.request(name)).result(), "float32")
    assert [rig.metrics.values[f"kv_transfer_bytes_total:{way}"] for way in ("load", "save")] == [0, 0]
    rig.assert_idle()


@pytest.fixture(scope="module")
def answers(uncached, trigger):
    return [(inputs, uncached(inputs)) for inputs in workload.mixed(trigger).values()]


@pytest.mark.parametrize("resident_tokens", [0, 40, 200, 100_000])
def test_the_bytes_are_the_same_whichever_tier_holds_a_span(make_rig, answers, resident_tokens):
    rig = make_rig(share_weights=True, resident_tokens=resident_tokens)
    for _ in range(2):
        for request, expected in [(rig.start(inputs), expected) for inputs, expected in answers]:
            assert Bytes.of(request.result()) == expected
    join_transfers()
    rig.assert_idle()
    assert bool(rig.metrics.values["kv_transfers_total:load"]) == (resident_tokens < 100_000)


def test_rule_8_a_span_on_the_device_gets_its_ticket_only_after_the_devices_event(site, monkeypatch):
    waiting, written = threading.Event(), threading.Event()

    class Late:
        def __init__(self, device):
            pass

        def wait(self):
            waiting.set()
            assert written.wait(60)

    monkeypatch.setattr(device_tier, "DeviceEvent", Late)
    with ThreadPoolExecutor(1) as thread:
        ticket = thread.submit(site.publish)
        assert waiting.wait(10)
        assert (ticket.done(), site.resident_bytes()) == (False, 0)
        written.set()
        assert site.is_intact(ticket.result())


def test_a_write_that_the_device_does_not_confirm_makes_no_ticket(site, monkeypatch):
    def broken(event):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(device_tier.DeviceEvent, "wait", broken)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        site.publish()
    assert (site.resident_bytes(), site.metrics.values["kv_transfer_failures_total:save"]) == (0, 1)


@pytest.mark.parametrize("later_spans", [0, 2, 4], ids=["on the device", "on both", "on the host"])
def test_a_key_is_filled_once_and_its_span_is_missing_once_it_is_released(site, later_spans):
    ticket = site.publish()
    for _ in range(later_spans):
        site.publish()
    again = ticket.blob.key, (), site.kv[ticket] + 1, TOKENS
    assert "already filled" in failure(site.tier.publish, *again)
    assert site.is_intact(ticket)
    assert (site.copies("load"), site.copies("save")) == (later_spans == 4, max(later_spans - 1, 0))
    site.store.release(ticket.blob.key)
    assert failure(site.tier.load, (ticket,)).startswith("missing KV")
    assert failure(site.tier.publish, *again).startswith("missing KV")
    assert site.metrics.values["kv_transfer_failures_total:load"] == 1


@pytest.mark.parametrize("later_spans", [0, 4], ids=["on the device", "on the host"])
def test_an_altered_ticket_gets_no_span_from_the_device_tier(site, later_spans):
    first, other = site.publish(), site.publish()
    second = site.publish((first,))
    for _ in range(later_spans):
        site.publish()
    for reason, prefix in [
        ("missing KV", [with_blob(first, key="0" * 32)]),
        ("missing KV", [with_blob(first, key=other.blob.key)]),
        ("missing KV", [with_blob(first, size=1)]),
        ("missing KV", [with_blob(first, checksum=other.blob.checksum)]),
        ("missing KV", [with_layout(first, next_position=7)]),
        ("missing KV", [other, with_layout(second, parent=other.blob.checksum)]),
        ("foreign KV", [with_layout(first, model="other/bfloat16")]),
        ("foreign KV", [second]),
        ("foreign KV", [other, second]),
        ("malformed KV", [first.trimmed(0)]),
        ("malformed KV", [first.trimmed(TOKENS + 1)]),
    ]:
        assert failure(site.tier.load, tuple(prefix)).startswith(reason), prefix
    assert torch.equal(site.tier.load((first.trimmed(3),))[0], site.kv[first][:, :, :, :3])


@pytest.mark.parametrize("damage", DAMAGE)
def test_kv_that_has_left_the_device_is_checksummed(site, damage):
    ticket, *_ = (site.publish() for _ in range(5))
    DAMAGE[damage](site.store._path(ticket.blob.key))
    assert failure(site.tier.load, (ticket,)).startswith(f"{damage} KV")


def test_a_released_span_is_never_written_back(site):
    for _ in range(10):
        site.store.release(site.publish().blob.key)
    assert (site.copies("save"), list(site.folder.iterdir())) == (0, [])
    assert site.metrics.values["kv_transfer_failures_total:save"] == 0


def test_a_stuck_write_back_delays_no_span_and_loses_none(site):
    hold = Hold(site.store, "put")
    tickets = [site.publish(settle=False) for _ in range(3)]
    wait_until(lambda: hold.caught)
    del site.store.put  # only that one stays held
    tickets += [site.publish(settle=False) for _ in range(4)]
    assert site.resident_bytes() == 4 * TOKENS * small.TOKEN_BYTES
    assert all(map(site.is_intact, tickets))
    hold.lift()
    join_transfers()
    assert all(map(site.is_intact, tickets))


def test_an_evicted_span_returns_to_the_device_when_it_is_used(site):
    ticket, *_ = (site.publish() for _ in range(5))
    assert all(site.is_intact(ticket) for _ in range(3))
    assert site.copies("load") == 1
    for _ in range(4):
        site.publish()
    assert (site.is_intact(ticket), site.copies("load")) == (True, 2)


def test_a_write_back_that_failed_before_its_first_byte_is_tried_again(site):
    site.store.put = mock.Mock(side_effect=RuntimeError("can't start new thread"))
    tickets = [site.publish() for _ in range(4)]
    del site.store.put
    tickets += [site.publish() for _ in range(2)]
    assert (site.is_intact(tickets[-1]), site.copies("load")) == (True, 0)
    assert all(map(site.is_intact, tickets))


def test_a_span_that_cannot_be_written_back_stays_until_it_is_released(site, caplog):
    def full(key, *parts, label):
        site.store._path(key).write_bytes(b"the first bytes")
        raise store_full()

    site.store.put = full
    tickets = [site.publish() for _ in range(4)]
    assert "/dev/shm is full" in failure(site.publish)
    join_transfers()
    assert all(map(site.is_intact, tickets))
    assert caplog.text.count("could not be written back: stage_failed: /dev/shm is full") == 4
    del site.store.put
    for ticket in tickets:
        site.store.release(ticket.blob.key)
    later = [site.publish() for _ in range(2)]
    assert site.is_intact(later[1])
    assert site.copies("load") == 0


def test_the_device_and_the_record_of_evicted_spans_stay_bounded_and_every_open_span_loads(site):
    def client(seed):
        choices, held = random.Random(seed), []
        for _ in range(150):
            held.append(site.publish(tokens=choices.randint(1, 5 * TOKENS), settle=False))
            assert site.is_intact(choices.choice(held))
            if len(held) > 4:
                site.store.release(held.pop(choices.randrange(5)).blob.key)
            with site.tier._lock:
                assert site.resident_bytes() <= 4 * TOKENS * small.TOKEN_BYTES
                assert len(site.tier._evicted) <= 3 * 20, "three times the open keys"

    with ThreadPoolExecutor(4) as clients:
        list(clients.map(client, range(4)))
    assert site.copies("save") > 200


def test_cached_spans_that_went_with_a_reloaded_stage_are_computed_again(make_rig, uncached):
    rig = make_rig(share_weights=True)
    rig.answer(workload.EDIT)
    rig.spans._resident.clear()
    result = rig.start(workload.EDIT).result()
    assert (result.latent.tobytes(), result.info["cached_tokens"]) == (uncached(workload.EDIT).latent, 0)
    rig.assert_idle()


def test_making_room_evicts_only_the_spans_that_the_host_has_too(site):
    site.tier._most_unwritten = TOKENS
    tickets = [site.publish() for _ in range(3)]
    before = site.resident_bytes()
    site.tier.evict()
    assert (site.copies("save"), site.resident_bytes()) == (2, before // 3)
    assert all(map(site.is_intact, tickets))
