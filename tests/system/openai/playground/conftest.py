"""Each module has a server of its own, with the demo model and a key."""

import os

import pytest

from tests.support.adapters import Trained
from tests.support.server import wait_until
from tests.system.openai.playground.user import set_up
from tests.system.openai.support import FLAGS, KEY, OpenAIServer
from triton_omni.bagel import demo


@pytest.fixture(scope="module")
def starting_server(browser, tmp_path_factory):
    adapter = Trained(demo.CHECKPOINT).save(tmp_path_factory.mktemp("adapter"))
    limits = ("--max-images=3", "--max-image-bytes=4000000", "--max-image-pixels=2000000")
    env = {**os.environ, "TRITON_OMNI_API_KEY": KEY}
    server = OpenAIServer(*FLAGS, *limits, f"--lora=grain={adapter}", key=KEY, env=env)
    try:
        wait_until(lambda: "the playground is at" in server.log, 120, "the routes' start")
        yield server
    finally:
        server.stop()


@pytest.fixture(scope="module")
def server(starting_server):
    with starting_server:
        yield starting_server


@pytest.fixture
def new_page(browser, starting_server):
    """It has loaded nothing yet. A script's error, or a request to elsewhere, fails the test."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, problems, allowed = context.new_page(), [], (starting_server.url, "data:")
        context.on("weberror", lambda error: problems.append(error.error))
        context.on("console", lambda line: "Content Security" in line.text and problems.append(line.text))
        context.on("request", lambda sent: sent.url.startswith(allowed) or problems.append(sent.url))
        yield page
    assert problems == []


@pytest.fixture
def page(new_page, server):
    return set_up(new_page, server)
