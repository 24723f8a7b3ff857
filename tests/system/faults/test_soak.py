from tests.system import soak


def test_a_short_soak(small_checkpoint, tmp_path):
    assert soak.run(small_checkpoint, tmp_path, requests=200) == []
