"""How a call finds the DiT stage when `bagel_ar` holds it. Triton's tensors are stand-ins."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from triton_omni.api.errors import InvalidArgument, StageFailed
from triton_omni.api.request import HEALTH
from triton_omni.rpc import wire

SECRET = "secret"


@pytest.fixture
def call(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton_python_backend_utils", SimpleNamespace())
    stages = importlib.import_module("triton_omni.serving.triton.stages")
    monkeypatch.setattr(stages, "tensors", mock.Mock(read_message=bytes, reply=bytes))
    replies = []
    monkeypatch.setattr(stages, "reply_later", lambda request, threads, reply, fail: replies.append(reply()))

    def call(stage, message, *, ar_holds=("ar", "dit"), dit_holds=()):
        models = {"v_ar": (stages.Ar(), ar_holds), "v_dit": (stages.Dit(), dit_holds)}

        def send(name, data):
            model, held = models[name]
            model._serves_fronts, model._secret, model.threads, model.replica = False, SECRET, None, None
            answers = {each: f"{each} in {name}".encode() for each in held}
            model._stages = {each: mock.Mock(**{"answer.return_value": answers[each]}) for each in held}
            return model.respond(data) or replies.pop()

        return wire.call_stage(send, "v", stage, message)

    return call


@pytest.mark.parametrize(
    "message", [HEALTH, wire.encode(wire.ShowFindings(SECRET))], ids=["health", "inquiry"]
)
def test_each_stage_answers_from_the_model_that_holds_it(call, message):
    assert call("ar", message) == b"ar in v_ar"
    assert call("dit", message) == b"dit in v_ar"
    assert call("dit", message, ar_holds=["ar"], dit_holds=["dit"]) == b"dit in v_dit"
    with pytest.raises(StageFailed, match="differ in share_weights"):
        call("dit", message, ar_holds=["ar"])


def test_naming_the_stage_does_not_replace_the_secret(call):
    with pytest.raises(InvalidArgument, match="not from this server"):
        call("ar", wire.FOR_DIT + wire.encode(wire.ShowFindings("guess")))


def test_a_front_of_another_version_is_told_so_instead_of_being_redirected(call):
    def hello(protocol):
        return wire.encode(wire.Hello(SECRET, "front", {"protocol": str(protocol)}))

    assert call("dit", hello(wire.PROTOCOL)) == b"dit in v_ar"
    with pytest.raises(StageFailed, match="they differ in protocol"):
        call("dit", hello(wire.PROTOCOL - 1))
