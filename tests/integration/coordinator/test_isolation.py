"""Clients can reach the inner models. That must give them nobody's KV, and no way to harm a request."""

import re

import pytest
from msgspec.structs import replace

from tests.support.jobs import picture_job
from tests.support.rig import Started
from triton_omni.api.errors import StageFailed
from triton_omni.jobs.messages import (
    Failed,
    Finished,
    SamplingParams,
)


def with_blob(ticket, **changes):
    return replace(ticket, blob=replace(ticket.blob, **changes))


def with_layout(ticket, **changes):
    return replace(ticket, layout=replace(ticket.layout, **changes))


def test_only_an_untouched_path_of_tickets_is_loaded(rig, tmp_path):
    first = rig.text(range(20), publish=True).ending().ticket
    second = rig.text(range(5), prefix=(first,), publish=True).ending().ticket
    other = rig.text(range(1, 21), publish=True).ending().ticket
    file = rig.store._path(first.blob.key)
    (outside := tmp_path / "outside").write_bytes(file.read_bytes())
    forgeries = [
        ("missing KV", [with_blob(first, key="0" * 32)]),
        ("missing KV", [with_blob(first, key=file.name)]),  # what a listing shows
        ("missing KV", [with_blob(first, key=str(outside))]),
        ("missing KV", [with_blob(first, key=f"../{tmp_path.name}/outside")]),
        ("missing KV", [with_blob(first, key="a\0b")]),
        ("short KV", [with_blob(first, size=1 << 60)]),
        ("corrupt KV", [with_blob(first, key=other.blob.key)]),
        ("corrupt KV", [with_layout(first, next_position=7)]),
        ("corrupt KV", [with_layout(first, tokens=10)]),
        ("corrupt KV", [other, with_layout(second, parent=other.blob.checksum)]),
        ("foreign KV", [with_layout(first, model="other/bfloat16")]),
        ("foreign KV", [second, first]),
        ("foreign KV", [second]),
        ("foreign KV", [other, second]),
        ("foreign KV", [first.trimmed(10), second]),
        ("malformed KV", [first.trimmed(0)]),
        ("malformed KV", [first.trimmed(21)]),
    ]

    def endings(prefix):
        job = picture_job(rig.store.open_key(), prefix)
        return {
            "ar": rig.text([1], SamplingParams(1), prefix=prefix).ending(),
            "dit": Started(rig.dit, job).ending(),
        }

    for reason, prefix in forgeries:
        for stage, ending in endings(tuple(prefix)).items():
            assert isinstance(ending, Failed), prefix
            assert str(ending.failure.error).startswith(f"stage_failed: {stage}: {reason}"), prefix
    assert all(isinstance(ending, Finished) for ending in endings((first, second)).values())


def test_kv_of_another_dtype_is_foreign(rig, make_rig):
    ticket = make_rig(dtype="bfloat16").text(range(20), publish=True).ending().ticket
    assert "foreign KV" in rig.text([1], prefix=(ticket,)).error_text()


def test_a_key_is_filled_once_and_only_while_it_is_open(rig):
    key = rig.store.open_key()
    assert re.fullmatch("[0-9a-f]{32}", key)
    blob = rig.store.put(key, b"first")
    with pytest.raises(StageFailed, match="already filled"):
        rig.store.put(key, b"second")
    assert rig.store.get(blob).tobytes() == b"first"
    rig.store.release(key)
    with pytest.raises(StageFailed, match="no such key"):
        rig.store.put(key, b"late")
    assert list(rig.folder.iterdir()) == []
