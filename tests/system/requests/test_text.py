"""Text that a stream sends while its picture is drawn."""

import pytest

from tests.integration.coordinator.test_overlap import CRITERIA
from tests.support.calls import Call
from tests.support.server import wait_until
from tests.support.workload import transfer_modes


@pytest.mark.parametrize("criteria", CRITERIA)
def test_a_stream_has_text_after_its_first_step(small_server, trigger, criteria):
    inputs = {**transfer_modes(trigger)[f"{criteria}_continue"], "max_tokens": 3000}
    call = Call(small_server, "sse", inputs).wait_for("step")
    wait_until(lambda: call.done() or "text" in call.events[call.events.index("step") :])
    call.cancel()
    assert "text" in call.events[call.events.index("step") :]
    small_server.wait_until_idle()
