"""Clients can reach the inner models. That must give them nobody's KV, and no way to harm a request."""

import pickle
import re

import msgspec
import pytest
from msgspec.structs import replace
from tritonclient.utils import InferenceServerException

from tests.handoff import footprint
from tests.handoff.calls import Call
from tests.handoff.rig import Started
from tests.handoff.workload import CHAT, ENDLESS_PICTURE
from tests.support import routes
from triton_omni.errors import StageFailed
from triton_omni.jobs import Decoding, DenoiseJob, Failed, Finished, Guidance, Noise, Order, TextJob
from triton_omni.serving import wire

WORKERS = ["bagel_ar", "bagel_dit", "bagel_coordinator"]
JOB = TextJob(id="job", request_id="job", timeout_s=5, prefix=(), ids=(1,))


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
        guidance = Guidance(1, 1, (0, 1), "global", 0)
        picture = {"size": (16, 16), "noise": Noise(0, (), 64), "time_points": 2, "timestep_shift": 1}
        header = {"id": "job", "request_id": "job", "timeout_s": 60, "publish_key": rig.store.open_slot()}
        job = DenoiseJob(**header, **picture, branches={"gen": prefix}, guidance=guidance)
        return {
            "ar": rig.text([1], Decoding(1), prefix=prefix).ending(),
            "dit": Started(rig.dit, job).ending(),
        }

    for reason, prefix in forgeries:
        for stage, ending in endings(tuple(prefix)).items():
            assert isinstance(ending, Failed), prefix
            assert ending.message.startswith(f"stage_failed: {stage}: {reason}"), prefix
    assert all(isinstance(ending, Finished) for ending in endings((first, second)).values())


def test_kv_of_another_dtype_is_foreign(rig, make_rig):
    ticket = make_rig(dtype="bfloat16").text(range(20), publish=True).ending().ticket
    assert "foreign KV" in rig.text([1], prefix=(ticket,)).ending().message


def test_a_slot_is_filled_once_and_only_while_it_is_open(rig):
    key = rig.store.open_slot()
    assert re.fullmatch("[0-9a-f]{32}", key)
    blob = rig.store.put(key, b"first")
    with pytest.raises(StageFailed, match="already filled"):
        rig.store.put(key, b"second")
    assert rig.store.get(blob).tobytes() == b"first"
    rig.store.release(key)
    with pytest.raises(StageFailed, match="no such slot"):
        rig.store.put(key, b"late")
    assert list(rig.folder.iterdir()) == []


def refusal(server, model, message):
    with pytest.raises(InferenceServerException) as error:
        routes.grpc_infer(server, {"message": message}, model)
    return error.value.message()


@pytest.mark.parametrize("model", WORKERS)
def test_a_message_without_the_servers_secret_is_refused(small_server, model):
    for secret in ("", "0" * 32, "é"):
        for message in (wire.Submit(secret, JOB), wire.Abort(secret, "job"), wire.Poll(secret, "", 0)):
            assert "invalid_argument: message is not from" in refusal(
                small_server, model, wire.encode(message)
            )


@pytest.mark.parametrize("model", [*WORKERS, "bagel_postprocess"])
def test_garbage_is_refused_and_nothing_is_unpickled(small_server, tmp_path, model):
    class Marker:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    mistyped = msgspec.msgpack.encode({"type": "Submit", "secret": 1, "job": []})
    submit = wire.encode(wire.Submit("", JOB))
    for garbage in (b"", b"\xff" * 100, b"\x91" * 100_000, submit[:-3], mistyped, pickle.dumps(Marker())):
        assert "invalid_argument: message is malformed" in refusal(small_server, model, garbage)
    assert list(tmp_path.iterdir()) == []
    assert Call(small_server, "http", CHAT).result().text


def test_an_order_that_skips_preprocessing_is_checked_all_the_same(small_server):
    for inputs, files in [
        ({"text_input": "", "num_inference_steps": 10**6}, ()),
        ({"text_input": [1], "modality": {}}, ()),
        ({"text_input": ""}, (b"not an image",)),
    ]:
        message = wire.encode(Order(inputs, files))
        assert refusal(small_server, "bagel_coordinator", message).startswith("invalid_argument: ")


def test_files_are_private_to_the_servers_user(tight_server):
    call = Call(tight_server, "sse", ENDLESS_PICTURE).wait_for("step")
    folder, store = tight_server.run_folder, tight_server.store_files()
    modes = {path: path.stat().st_mode for path in [*footprint.entries(folder), *store, folder / "secret"]}
    call.cancel()
    assert store
    assert len(footprint.entries(folder)) > 1
    assert [path for path, mode in modes.items() if mode & 0o077] == []
