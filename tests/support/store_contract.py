"""What every store promises. A subclass gives the fixture `site`."""

import random
from collections.abc import Callable
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from tests.support.held_store import failure
from tests.support.server import wait_until
from triton_omni.kv.store import Store

DATA = random.Random(0).randbytes(100_003)


@dataclass
class Site:
    owner: Store
    stage: Store
    holdings: Callable[[], int]  # keys, files and bytes, added up over every place that could hold one
    settle: Callable[[], None] = lambda: None  # wait for the losers of races

    def wait_until_empty(self):
        self.settle()
        wait_until(lambda: self.holdings() == 0, 8, "an empty store")


class Contract:
    @pytest.fixture
    def new_key(self, site):
        keys = []

        def open_key():
            keys.append(site.owner.open_key())
            return keys[-1]

        yield open_key
        site.settle()
        for key in keys:
            site.owner.release(key)
        site.wait_until_empty()

    @pytest.mark.parametrize("parts", [(), (b"x",), (DATA, b"", DATA[:7], DATA)], ids=["none", "one", "many"])
    def test_the_parts_come_back_joined_whoever_writes_and_reads(self, site, new_key, parts):
        for writer in site.owner, site.stage:
            blob = writer.put(new_key(), *parts, label=b"layout")
            for reader in site.owner, site.stage:
                assert reader.get(blob, b"layout").tobytes() == b"".join(parts)
        assert site.holdings() > 0

    @pytest.mark.parametrize("second", [DATA[::-1], DATA[:5], DATA * 2], ids=["as long", "shorter", "longer"])
    def test_a_second_put_is_refused_and_changes_nothing(self, site, new_key, second):
        blob = site.stage.put(new_key(), DATA)
        site.settle()
        assert "already filled" in failure(site.owner.put, blob.key, second)
        assert site.stage.get(blob).tobytes() == site.owner.get(blob).tobytes() == DATA

    @pytest.mark.parametrize(
        ("change", "label", "error"),
        [
            ({"key": "../" * 9 + "etc/passwd"}, b"layout", "missing KV"),
            ({"size": len(DATA) - 1}, b"layout", "short KV"),
            ({"size": 1 << 50}, b"layout", "short KV"),
            ({"checksum": "0" * 32}, b"layout", "corrupt KV"),
            ({}, b"another layout", "corrupt KV"),
        ],
    )
    def test_a_ticket_that_does_not_fit_its_entry_is_refused(self, site, new_key, change, label, error):
        blob = site.stage.put(new_key(), DATA, label=b"layout")
        site.settle()
        assert failure(site.stage.get, replace(blob, **change), label).startswith(error)

    def test_a_released_entry_is_missing(self, site, new_key):
        blob = site.stage.put(new_key(), DATA)
        site.settle()
        site.owner.release(blob.key)
        site.wait_until_empty()
        assert failure(site.stage.get, blob).startswith("missing KV")
        assert failure(site.owner.get, blob).startswith("missing KV")

    def test_a_put_after_the_release_fails_and_leaves_nothing(self, site, new_key):
        site.owner.release(key := new_key())
        site.wait_until_empty()
        new_key()  # the next request's
        assert failure(site.stage.put, key, DATA).startswith("missing KV")

    def test_a_stage_can_use_a_key_of_its_own(self, site, new_key):
        blob = site.stage.put(site.stage.open_key(), DATA)
        assert site.stage.get(blob).tobytes() == DATA
        site.stage.release(blob.key)

    def test_a_lack_of_room_for_an_answer_comes_with_advice(self, site):
        site.owner.require_room(1)
        assert "--shm-size" in failure(site.owner.require_room, 1 << 60)
