from tests.system.soak.run import run


def test_a_short_soak(small_checkpoint, tmp_path):
    assert run(small_checkpoint, tmp_path, requests=200) == []
