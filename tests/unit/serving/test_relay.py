from contextlib import closing

import pytest

from triton_omni.api.errors import Reason, StageFailed
from triton_omni.jobs.messages import Failure
from triton_omni.rpc.control import Instruction, Status
from triton_omni.serving.triton.relay import RelayedStage, RelayServer


class StageStandIn:
    error = None

    def answer(self, call):
        if self.error:
            raise self.error
        return b"ok"

    def control(self, instruction):
        return Status(busy=instruction.refuse_new is not None, lost_stages=())


def test_a_relayed_stage_answers_and_fails_as_the_stage_does(tmp_path):
    stage, relayed = StageStandIn(), RelayedStage(tmp_path / "socket")
    with closing(RelayServer(tmp_path / "socket", stage)):
        assert relayed.answer(None) == b"ok"
        assert relayed.control(Instruction(refuse_new=Failure.of(StageFailed("draining")))).busy
        stage.error = StageFailed("gone", reason=Reason.KV_LOST)
        with pytest.raises(StageFailed, match="gone") as raised:
            relayed.answer(None)
        assert raised.value.reason is Reason.KV_LOST
    with pytest.raises(StageFailed, match="whose process it shares, is not loaded"):
        relayed.answer(None)
    assert relayed.control(Instruction()).lost_stages == ("dit",)
