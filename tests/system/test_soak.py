from tests.system import soak


def test_a_short_soak(small_checkpoint):
    assert soak.run(small_checkpoint, requests=200) == []
