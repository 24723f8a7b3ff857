"""Moments that a real master offers too rarely to test, with a stand-in for Mooncake's client."""

import threading

import pytest

from tests.support.server import wait_until
from triton_omni.kv.mooncake import names, open_keys, store
from triton_omni.kv.mooncake.client import Absent


class StandIn:
    segment = "here"

    def __init__(self):
        self.objects, self.before_write = {}, lambda name: None

    def write(self, name, parts, segment, pinned):
        self.before_write(name)
        self.objects.setdefault(name, b"".join(parts))

    def exist(self, *wanted):
        return [name in self.objects for name in wanted]

    def remove(self, *wanted):
        for name in wanted:
            self.objects.pop(name, None)
        return [True] * len(wanted)

    def size(self, name):
        return len(self.objects[name])

    def read_part(self, name, start, size):
        return self.objects[name][start : start + size]

    def close(self):
        pass


@pytest.fixture
def client():
    return StandIn()


@pytest.fixture
def owner(client, monkeypatch, tmp_path):
    monkeypatch.setattr(store, "MooncakeClient", lambda *_: client)
    monkeypatch.setattr(open_keys, "_MARK_WAIT_S", 0.2)
    yield (owner := store.MooncakeStore(None, tmp_path, budget=1))
    owner.close()


def test_a_put_waits_for_a_mark_that_the_master_was_slow_to_take(client, owner):
    other = owner.open_key()
    wait_until(lambda: names.owner_mark(client.segment) in client.objects)
    client.before_write = lambda name: "-mark-" in name and threading.Event().wait(0.8)
    key = owner.open_key()
    assert owner.put(key, b"pixels").size == 6
    for each in other, key:
        owner.release(each)
    wait_until(lambda: not client.objects)


def test_a_mark_that_is_lost_in_mid_write_is_written_again(client, owner):
    def lose_once(name):
        client.before_write = lambda name: None
        raise Absent

    client.before_write = lose_once
    assert owner.put(owner.open_key(), b"pixels").size == 6
