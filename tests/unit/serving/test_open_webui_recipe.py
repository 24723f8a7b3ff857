"""The recipe against the defaults in `config.py` of Open WebUI 0.12.4."""

import pytest

from tests.support.open_webui import recipe

# Each is api.openai.com unless it is set. None falls back on the first.
OPENAI_BY_DEFAULT = (
    "OPENAI_API_BASE_URL",
    "IMAGES_OPENAI_API_BASE_URL",
    "IMAGES_EDIT_OPENAI_API_BASE_URL",
    "RAG_OPENAI_API_BASE_URL",
    "AUDIO_STT_OPENAI_API_BASE_URL",
    "AUDIO_TTS_OPENAI_API_BASE_URL",
    "AUDIO_REALTIME_OPENAI_API_BASE_URL",
)


@pytest.mark.parametrize("name", OPENAI_BY_DEFAULT)
def test_no_address_is_left_at_openais(name):
    assert recipe().get(name, "https://api.openai.com/v1") == "http://127.0.0.1:8080/v1"


def test_no_proxy_sees_a_chat():
    assert "127.0.0.1" in recipe().get("no_proxy", "").split(",")


def test_no_button_uploads_a_chat():
    assert recipe().get("ENABLE_COMMUNITY_SHARING") == "false"


def test_it_listens_on_loopback_and_leaves_port_8080_to_the_server():
    assert recipe().get("ARGUMENTS") == "serve --host 127.0.0.1 --port 3000"
