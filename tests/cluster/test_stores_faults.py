"""The Mooncake store when its master, a link or a process fails."""

import random

import pytest
from msgspec.structs import replace

from tests.cluster import inside
from tests.cluster.remote_store import Process, RemoteStore, opened
from tests.support.held_store import failure
from tests.support.namespaces import Master, Network
from tests.support.server import wait_until
from tests.support.store_contract import DATA
from triton_omni.api.errors import SetupError

BOTH = ["shm", "mooncake"]
OUTAGE_S, SLACK_S = 5, 2


@pytest.fixture
def network():
    with Network() as network:
        yield network


def deploy(network, *master_flags, second_is_owner=False, **settings):
    master = Master(network.host("master"), *master_flags)
    owner = RemoteStore(network.host("front"), master, owner=True, **settings)
    second = RemoteStore(network.host("second"), master, owner=second_is_owner, **settings)
    return master, *opened(owner, second)


def keys_in(master):
    return master.metrics()["master_key_count"]


def test_a_span_of_516_mb_arrives_even_if_its_copy_outlasts_the_masters_lease(network):
    size, patient = 516_000_000, ("--put_start_discard_timeout_sec=60", "--put_start_release_timeout_sec=90")
    master, owner, stage = deploy(network, "--default_kv_lease_ttl=1", *patient, kv_store_bytes=size)
    blob = stage.run(inside.put_pattern, owner.open_key(), size)
    assert stage.run(inside.has_pattern, blob)
    owner.release(blob.key)
    master.wait_until_empty()


def test_an_evicted_or_damaged_entry_is_missing_and_the_rest_are_intact(network):
    master, owner, stage = deploy(network, "--default_kv_lease_ttl=1")
    waiting = owner.open_key()
    contents = [random.Random(seed).randbytes(4 << 20) for seed in range(10)]  # five times the budget
    blobs = [stage.put(owner.open_key(), content) for content in contents]
    error, seconds, _ = stage.run(inside.timed, "get", blobs[0])
    assert error.startswith("missing KV") and seconds < SLACK_S
    assert master.metrics()["master_evicted_key_count"] > 0
    assert stage.get(blobs[-1]).tobytes() == contents[-1]
    assert stage.get(stage.put(waiting, DATA)).tobytes() == DATA  # open keys are not evicted

    assert failure(stage.get, replace(blobs[-1], checksum="0" * 32)).startswith("corrupt KV")
    assert failure(stage.get, blobs[-1]).startswith("missing KV")


def test_a_restarted_master_forgets_entries_but_open_keys_can_still_be_filled(network):
    master, owner, stage = deploy(network)
    forgotten, early = stage.put(owner.open_key(), DATA), owner.open_key()
    master.kill()
    meanwhile = owner.open_key()
    master.start()
    for key in early, meanwhile:
        assert owner.get(stage.put(key, DATA[::-1])).tobytes() == DATA[::-1]
    error, seconds, _ = stage.run(inside.timed, "get", forgotten)
    assert error.startswith("missing KV") and seconds < SLACK_S
    for key in forgotten.key, early, meanwhile:
        owner.release(key)
    master.wait_until_empty(5)


def test_a_cut_link_fails_copies_in_time_blocks_no_release_and_heals(network):
    master, owner, stage = deploy(network)
    front = network.hosts[1]
    kept, dropped = (stage.put(owner.open_key(), DATA) for _ in range(2))
    front.cut()  # the owner loses the master, and the stage loses the owner's memory
    stage.begin(inside.timed, "get", kept)
    assert owner.run(inside.timed, "release", dropped.key)[1] < 1
    owner.begin(inside.timed, "get", kept)
    for store in owner, stage:
        error, seconds, longest_pause = store.result()
        assert error.startswith("the KV store failed") and seconds < OUTAGE_S + SLACK_S
        assert longest_pause < SLACK_S
    front.restore()
    fresh = owner.open_key()
    wait_until(lambda: keys_in(master) == 4, what="the release and the new key")  # and `kept`, and the roll
    assert stage.get(stage.put(fresh, DATA[::-1])).tobytes() == DATA[::-1]
    owner.release(fresh)
    owner.release(kept.key)
    master.wait_until_empty(5)


def test_a_put_that_ends_after_its_release_leaves_nothing_even_if_its_writer_dies(network):
    master, owner, stage = deploy(network)
    other = owner.open_key()
    baseline = keys_in(master)

    def release_under_a_put(then_die):
        stage.run(inside.start_put_and_stop_before_writing, key := owner.open_key(), DATA, then_die)
        owner.release(key)
        wait_until(lambda: keys_in(master) == baseline)

    release_under_a_put(then_die=False)
    assert stage.run(inside.finish_put).startswith("missing KV")
    assert keys_in(master) == baseline

    owner.run(inside.sweep_again_after, 1.5)
    release_under_a_put(then_die=True)
    stage.begin(inside.finish_put)
    stage.process.wait(10)
    assert keys_in(master) == baseline + 1
    owner.run(inside.fail_removals_for, 0.3)
    owner.release(other)
    master.wait_until_empty(5)


def test_a_stage_that_dies_in_mid_copy_loses_no_other_entry_and_leaks_nothing(network):
    hasty = "--put_start_discard_timeout_sec=1", "--put_start_release_timeout_sec=2"
    master, owner, stage = deploy(network, *hasty)
    front, blob, key = network.hosts[1], stage.put(owner.open_key(), DATA), owner.open_key()
    baseline = keys_in(master)
    front.cut()
    stage.begin(inside.timed, "put", key, DATA)
    wait_until(lambda: keys_in(master) > baseline, what="the copy's start")
    stage.kill()
    front.restore()
    assert owner.get(blob).tobytes() == DATA
    owner.release(key)
    owner.release(blob.key)
    master.wait_until_empty(15)


def test_threads_fill_their_own_fronts_memory_under_hashed_names(network):
    master, owner, another_front = deploy(network, second_is_owner=True)
    keys = [owner.open_key() for _ in range(16)]
    assert another_front.run(inside.echo_at_once, keys)
    another_front.close()  # its memory goes with it
    names = master.host.fetch(master.METRICS_PORT, "/get_all_keys")
    assert not any(key[:32] in names for key in keys)
    assert names.count("triton-omni-entry") == len(keys)
    assert master.metrics()["master_allocated_bytes"] > len(keys) * 300_000
    assert another_front.leave() == 0


def test_mooncakes_late_losers_are_counted_warned_of_once_and_leave_nothing(network):
    master = Master(network.host("master"))
    (store,) = opened(RemoteStore(network.host("front"), master, owner=True, kv_store=BOTH))
    store.run(inside.hold_mooncake, "put")
    saved = store.put(store.open_key(), DATA)
    store.release(saved.key)
    later = store.open_key()
    assert store.run(inside.lift) == (0, 1)

    blob = store.put(later, DATA[::-1])
    before = store.run(inside.settle)
    store.run(inside.hold_mooncake, "get")
    assert store.get(blob).tobytes() == DATA[::-1]
    assert store.run(inside.lift) == (before, before + 1)
    assert store.get(blob).tobytes() == DATA[::-1]
    store.release(later)
    master.wait_until_empty(5)
    assert store.log.count("late completion") == 1

    master.kill()  # on one host, shared memory is enough
    assert store.get(store.put(store.open_key(), DATA)).tobytes() == DATA


def test_a_start_without_a_master_fails_in_one_line(network, monkeypatch):
    monkeypatch.setenv("MC_RPC_TIMEOUT_MS", "200")
    master, front = Master(network.host("master")), network.host("front")
    no_master, nothing = (
        RemoteStore(front, master, owner=True, mooncake_master=f"{master.host.address}:{port}")
        for port in (master.METRICS_PORT, 1)
    )
    with pytest.raises(SetupError, match=r"^Mooncake did not start .* is a master .*$"):
        opened(no_master)
    with pytest.raises(SetupError, match=rf"^no Mooncake master answers at {master.host.address}:1 .*$"):
        opened(nothing)


def test_rdma_without_a_usable_adapter_does_not_fall_back_to_tcp(network, tmp_path):
    master, front = Master(network.host("master")), Process(network.host("front"))
    for devices in ("", "mlx5_0"):
        with pytest.raises(SetupError, match=r"Mooncake did not start on \S+ over rdma"):
            front.run(
                inside.start_rdma_with_a_device_file, master.address, tmp_path, mooncake_devices=devices
            )
