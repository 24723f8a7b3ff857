import threading
import time

import pytest

from triton_omni import StageFailed
from triton_omni.serving.triton.backend.call_gate import CallGate


def gate_that_hears(*answers):
    gate, left = CallGate(), list(answers)
    gate.is_loaded = lambda: left.pop(0)
    return gate, left


def test_a_model_that_owes_a_response_never_asks():
    gate, _ = gate_that_hears()
    gate.note_request(owed=1)
    time.sleep(0.15)
    gate.check()


def test_an_unloaded_model_asks_once_and_any_request_opens_it_again():
    gate, left = gate_that_hears(False, True)
    for _ in range(2):
        with pytest.raises(StageFailed, match="being unloaded"):
            gate.check()
    assert left == [True]
    gate.note_request()
    time.sleep(0.15)
    gate.check()
    assert not left


def test_after_a_gap_finalize_may_come_before_the_question():
    gate, left = gate_that_hears(True)
    threading.Timer(0.02, gate.close).start()
    with pytest.raises(StageFailed, match="being unloaded"):
        gate.check()
    assert left
