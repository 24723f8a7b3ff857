"""The playground's tests share a server with the demo model and a key."""

import os

import pytest

from tests.support.adapters import Trained
from tests.system.openai.playground.user import set_up
from tests.system.openai.support import FLAGS, KEY, OpenAIServer
from triton_omni.bagel import demo


@pytest.fixture(scope="package")
def server_flags(tmp_path_factory):
    adapter = Trained(demo.CHECKPOINT).save(tmp_path_factory.mktemp("adapter"))
    limits = ("--max-images=3", "--max-image-bytes=4000000", "--max-image-pixels=2000000")
    return *FLAGS, *limits, "--max-image-requests=3", f"--lora=grain={adapter}"


@pytest.fixture(scope="package")
def server(server_flags):
    with OpenAIServer(*server_flags, key=KEY, env={**os.environ, "TRITON_OMNI_API_KEY": KEY}) as server:
        yield server


@pytest.fixture
def origin(server):
    return server.url


@pytest.fixture
def new_page(browser, origin):
    """It has loaded nothing yet. A script's error, or a request to elsewhere, fails the test."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, problems, allowed = context.new_page(), [], (origin, "data:")
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
        context.on("request", lambda sent: sent.url.startswith(allowed) or problems.append(sent.url))
        yield page
    assert problems == []


@pytest.fixture
def page(new_page, server):
    return set_up(new_page, server)
