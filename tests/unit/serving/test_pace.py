import pytest

from triton_omni.serving.openai.http.pace import Pace


def seconds_survived(rate, head_start=0, most=1500):
    pace = Pace(30)
    pace.record(head_start, 0)
    for second in range(most):
        if pace.left_s < 1:
            return second
        pace.record(rate, 1)
    return most


@pytest.mark.parametrize("rate", [8 << 10, 30_000, 10**6])
def test_a_slow_steady_upload_goes_on(rate):
    assert seconds_survived(rate) == 1500


@pytest.mark.parametrize("head_start", [0, 10**8])
@pytest.mark.parametrize("rate", [0, 1, 100])
def test_a_stall_or_a_trickle_ends_whatever_came_before(rate, head_start):
    assert seconds_survived(rate, head_start) == 30


def test_a_body_that_holds_much_must_come_faster():
    assert seconds_survived(16 << 10, head_start=3 * 10**8) < 40
