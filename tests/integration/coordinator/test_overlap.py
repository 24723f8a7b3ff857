"""With stop_after_transfer false, denoising runs beside decoding."""

import pytest

from tests.support.sampling import makes_draw
from tests.support.server import wait_until
from tests.support.workload import transfer_modes
from triton_omni.jobs.messages import Progress

CRITERIA = ["prefill_finished", "special_token"]


@pytest.mark.parametrize("criteria", CRITERIA)
def test_the_whole_picture_is_denoised_while_decoding_is_held_back(rig, trigger, criteria):
    modes = transfer_modes(trigger)
    stopped = rig.answer(modes[f"{criteria}_stop"])
    last_draw = modes[f"{criteria}_stop"]["max_tokens"] - 1
    last_token = rig.gate(rig.runner, "run", makes_draw(last_draw))
    request = rig.start(modes[f"{criteria}_continue"])
    last_token.wait()
    wait_until(lambda: any(isinstance(e, Progress) and e.info.get("step") == 2 for e in request.events))
    assert not request.ended
    last_token.open()
    result = request.result()
    assert result.image_bytes == stopped.file
    assert result.text.startswith(stopped.text)
    assert len(result.text) > len(stopped.text)
