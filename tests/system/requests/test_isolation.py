"""What a server's clients and other users cannot reach."""

import pickle

import msgspec
import pytest
from tritonclient.utils import InferenceServerException

from tests.support import footprint, routes
from tests.support.calls import Call
from tests.support.workload import CHAT, ENDLESS_PICTURE
from triton_omni.api.conversation import ImagePart
from triton_omni.jobs.messages import (
    RequestPayload,
    TextJob,
)
from triton_omni.rpc import wire

WORKERS = ["bagel_ar", "bagel_dit", "bagel_coordinator"]
JOB = TextJob(id="job", request_id="job", timeout_s=5, prefix=(), ids=(1,))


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
        ({"text_input": ""}, (ImagePart("images[0]", b"not an image"),)),
        ({"text_input": ""}, (ImagePart("a\nforged line", b""),)),
    ]:
        message = wire.encode(RequestPayload(inputs, files))
        error = refusal(small_server, "bagel_coordinator", message)
        assert error.startswith("invalid_argument: ")
        assert "forged line" not in error


def test_files_are_private_to_the_servers_user(tight_server):
    call = Call(tight_server, "sse", ENDLESS_PICTURE).wait_for("step")
    folder, store = tight_server.run_folder, tight_server.store_files()
    modes = {path: path.stat().st_mode for path in [*footprint.entries(folder), *store, folder / "secret"]}
    call.cancel()
    assert store
    assert len(footprint.entries(folder)) > 1
    assert [path for path, mode in modes.items() if mode & 0o077] == []
