"""What needs no Mooncake. In the races, a second folder plays its part."""

import random
import sys
import threading
import time
import weakref
from unittest.mock import Mock

import numpy as np
import pytest

from tests.support.held_store import Counts, Hold, failure, wait_for_losers
from tests.support.store_contract import DATA, Contract, Site
from triton_omni.api.errors import SetupError, StageFailed
from triton_omni.kv import opening
from triton_omni.kv.mooncake import client
from triton_omni.kv.mooncake.client import Unavailable
from triton_omni.kv.mooncake.retrier import Retrier
from triton_omni.kv.racing import RacingStore
from triton_omni.kv.store import SharedMemoryStore
from triton_omni.settings import parse_settings

BOTH = {"kv_store": ["shm", "mooncake"], "mooncake_master": "127.0.0.1:1"}  # which nothing contacts


def store_in(folder):
    folder.mkdir(exist_ok=True)
    return SharedMemoryStore(folder)


def files_under(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


class TestSharedMemory(Contract):
    @pytest.fixture
    def site(self, tmp_path):
        return Site(store_in(tmp_path), store_in(tmp_path), lambda: len(files_under(tmp_path)))


class Race:
    def __init__(self, folder):
        self.near, self.far, self.metrics = (
            store_in(folder / "near"),
            store_in(folder / "far"),
            Counts(),
        )
        self.store = RacingStore(self.near, self.far, self.metrics, spans_hosts=False)

    def filled(self):
        blob = self.store.put(self.store.open_key(), DATA)
        wait_for_losers()
        return blob


def late_warnings(caplog):
    return [record for record in caplog.records if "late completion" in record.message]


@pytest.mark.parametrize("side", ["near", "far"])
@pytest.mark.parametrize("damage", [b"", DATA[:100], DATA[::-1]], ids=["empty", "short", "corrupt"])
def test_a_damaged_copy_that_comes_first_does_not_win(tmp_path, side, damage):
    race = Race(tmp_path)
    blob = race.filled()
    files_under(tmp_path / side)[0].write_bytes(damage)
    intact = Hold(race.far if side == "near" else race.near, "get")
    threading.Timer(0.05, intact.lift).start()
    assert race.store.get(blob).tobytes() == DATA


@pytest.mark.parametrize("side", ["near", "far"])
def test_a_late_load_is_counted_warned_of_once_and_touches_nothing(tmp_path, caplog, side):
    race = Race(tmp_path)
    blob = race.filled()
    before = race.metrics.stale
    loser = Hold(getattr(race, side), "get")
    results = [race.store.get(blob) for _ in range(3)]
    for result in results:
        result[:] = 7  # the reader reuses its memory
    assert race.metrics.stale == before
    loser.lift()
    wait_for_losers()
    assert race.metrics.stale == before + 3
    assert len(late_warnings(caplog)) == 1
    assert all((result == 7).all() for result in results)


def test_a_late_save_from_reused_memory_is_never_read_as_the_entry(tmp_path):
    race, memory = Race(tmp_path), bytearray(DATA)
    loser = Hold(race.far, "put")
    blob = race.store.put(race.store.open_key(), memoryview(memory))
    memory[:] = DATA[::-1]
    loser.lift()
    wait_for_losers()
    assert race.metrics.stale == 1
    assert race.store.get(blob).tobytes() == DATA
    race.near.release(blob.key)
    assert failure(race.store.get, blob).startswith("corrupt KV")


def test_across_hosts_a_near_copy_alone_is_no_success(tmp_path, monkeypatch):
    far = store_in(tmp_path / "far")
    monkeypatch.setattr(opening, "MooncakeStore", lambda *_: far)
    settings = parse_settings({**BOTH, "dit_url": "127.0.0.1:2"})
    store = opening.open_store(settings, tmp_path, Counts(), budget=1 << 20)
    far.release(key := store.open_key())
    assert failure(store.put, key, DATA).startswith("missing KV")


def test_one_store_without_room_for_keys_is_no_failure(tmp_path):
    race = Race(tmp_path)
    (tmp_path / "near").rmdir()
    assert race.store.get(race.filled()).tobytes() == DATA


def test_what_the_near_store_lacks_does_not_hide_the_far_stores_error(tmp_path):
    race = Race(tmp_path)
    race.near.release((blob := race.filled()).key)
    files_under(tmp_path / "far")[0].write_bytes(b"x")
    assert failure(race.store.get, blob).startswith("short KV")


def test_a_call_that_never_returns_is_given_up():
    stuck, started = threading.Event(), time.monotonic()
    assert "gave no answer" in failure(Retrier(0.2).run, 0, lambda: stuck.wait(10))
    assert time.monotonic() - started < 3
    stuck.set()


def test_a_large_copy_gets_more_time_but_no_more_for_an_outage():
    assert Retrier(0.01).run(516_000_000, lambda: time.sleep(0.3) or "copied") == "copied"

    def refuse():
        raise Unavailable("away")

    started = time.monotonic()
    assert failure(Retrier(0.2).run, 100_000_000, refuse) == "the KV store failed: away"
    assert time.monotonic() - started < 3


@pytest.mark.parametrize(("seconds", "is_kept"), [(3, False), (60, True)])
def test_memory_is_kept_if_mooncake_gave_up_a_copy_without_stopping_it(monkeypatch, seconds, is_kept):
    library, memory = Mock(), np.ones(10, np.uint8)
    native, reference = library.MooncakeDistributedStore(), weakref.ref(memory)
    native.setup.return_value = native.register_buffer.return_value = 0
    native.batch_put_from_multi_buffers.return_value = [-800]
    monkeypatch.setattr(client, "_import_library", lambda: library)
    monkeypatch.setattr(client, "_address_towards", lambda master: "127.0.0.1")
    monkeypatch.setattr(client, "time", Mock(monotonic=iter([0, seconds]).__next__))
    connection = client.MooncakeClient(parse_settings({"mooncake_master": "127.0.0.1:1"}), 0)
    with pytest.raises(Unavailable, match="broke off"):
        connection.write("name", [memory.data], "segment", pinned=False)
    del memory
    assert (reference() is not None) == is_kept


def test_rdma_without_a_device_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(client, "_import_library", Mock)
    monkeypatch.setattr(client, "_RDMA_DEVICES", tmp_path)
    with pytest.raises(SetupError, match="is rdma, but"):
        client.MooncakeClient(parse_settings({**BOTH, "mooncake_protocol": "rdma"}), 0)


@pytest.mark.parametrize(
    ("source", "advice"),
    [
        ("import no_such_package", r"pip install 'triton-omni\[mooncake\]'"),
        ("raise ImportError('libibverbs.so.1: cannot open')", "libibverbs.so.1.*install libibverbs1"),
    ],
)
def test_a_missing_package_or_library_is_one_line_of_advice(tmp_path, monkeypatch, source, advice):
    (tmp_path / "mooncake.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("os.environ", {})  # or Mooncake's defaults would reach later tests
    monkeypatch.delitem(sys.modules, "mooncake", raising=False)
    monkeypatch.delitem(sys.modules, "mooncake.store", raising=False)
    with pytest.raises(SetupError, match=advice):
        opening.open_store(
            parse_settings({"mooncake_master": "127.0.0.1:1"}), tmp_path, Counts(), budget=1 << 20
        )


@pytest.mark.parametrize("size", [0, 1023, 1024, 5000])
def test_an_entry_that_is_read_in_pieces_is_whole_and_checked_to_its_last_byte(tmp_path, monkeypatch, size):
    monkeypatch.setattr("triton_omni.kv.store._CHUNK_BYTES", 512)
    store, data = SharedMemoryStore(tmp_path), random.Random(0).randbytes(size)
    blob = store.put(store.open_key(), data[:700], data[700:])
    assert store.get(blob).tobytes() == data
    if size:
        next(tmp_path.iterdir()).write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
        with pytest.raises(StageFailed, match="corrupt KV"):
            store.get(blob)
