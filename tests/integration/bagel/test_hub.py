"""Models named by a Hugging Face id."""

import pytest

from tests.support import reference
from tests.support.hub import COMMIT, stand_in_hub
from tests.support.server import run_command


@pytest.fixture
def hub(tmp_path):
    with stand_in_hub("someone/bagel", reference.CHECKPOINT, tmp_path / "cache") as hub:
        yield hub


def render(tmp_path, environment, *flags):
    return run_command("repository", "--out", tmp_path / "models", *flags, env=environment)


def test_an_id_is_downloaded_with_progress_and_then_works_offline(hub, tmp_path):
    environment, asked = hub
    offline, flags = environment | {"HF_HUB_OFFLINE": "1"}, ("--model", "someone/bagel", "--revision", "v2")
    refused = render(tmp_path, offline, *flags)
    assert (refused.returncode, asked) == (1, [])
    assert "not in the cache, and HF_HUB_OFFLINE is set" in refused.stderr

    downloaded = render(tmp_path, environment, *flags)
    assert downloaded.returncode == 0, downloaded.stderr
    assert "100%" in downloaded.stderr
    assert any("/v2" in path for path in asked)
    assert COMMIT in (tmp_path / "models/bagel_dit/config.pbtxt").read_text()

    asked.clear()
    assert (render(tmp_path, offline, *flags).returncode, asked) == (0, [])


def test_a_wrong_id_is_one_line(hub, tmp_path):
    refused = render(tmp_path, hub[0], "--model", "models/typo")
    assert refused.returncode == 1
    assert refused.stderr.startswith("triton-omni: error: model models/typo is not a folder")
    assert len(refused.stderr.splitlines()) == 1
