"""What the playground shows of a server that starts, wants a key, hangs or stops.

The first test needs the server while it starts, and the last one stops it.
"""

import contextlib
import os

import psutil
import pytest
from playwright.sync_api import expect

from tests.support.server import suspended, wait_until
from tests.system.openai.playground.user import begin_endless, enter_key, press, set_up
from tests.system.openai.support import KEY, OpenAIServer


@pytest.fixture(scope="module")
def starting_server(browser, server_flags):
    server = OpenAIServer(*server_flags, key=KEY, env={**os.environ, "TRITON_OMNI_API_KEY": KEY})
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
def origin(starting_server):
    return starting_server.url


def triton_with_all_its_models(launcher):
    """Until it has started them it runs short commands, whose zombies would pass for dead models."""
    with contextlib.suppress(psutil.Error):
        for triton in launcher.children():
            stubs = [child.name().startswith("triton_python") for child in triton.children()]
            if stubs == [True] * 6:
                return triton
    return None


def test_keys_while_the_model_loads(new_page, starting_server):
    page, launcher = new_page, psutil.Process(starting_server.process.pid)
    with suspended(wait_until(lambda: triton_with_all_its_models(launcher), 120, "Triton's start")):
        assert "default-src 'none'" in page.goto(starting_server.url).headers["content-security-policy"]
        enter_key(page, "two words")
        expect(page.locator("#key-error")).to_contain_text("no spaces")
        enter_key(page, "wrong")
        expect(page.locator("#key-error")).to_have_text("The server refused that key.")
        expect(page.locator("#key")).to_be_focused()
        enter_key(page, KEY)
        expect(page.get_by_text("The server is starting.")).to_be_visible()
        expect(page.locator("#key-form")).to_be_hidden()
        expect(page.locator("#send")).to_be_disabled()
        expect(page.locator("#prompt")).to_be_focused()
    expect(page.locator("#status")).to_contain_text("Demo model", timeout=180_000)
    expect(page.locator("#server-notice")).to_be_hidden()
    expect(page.locator("#send")).to_be_enabled()


def test_the_send_button_is_disabled_until_the_server_has_answered(page):
    for blocked in ("**/main.js", "**/models"):
        page.route(blocked, lambda route: route.abort())
        page.reload()
        assert page.locator("#send").is_disabled(), blocked
        page.unroute(blocked)
    expect(page.locator("#send")).to_be_enabled()
    assert page.locator("#demo-notice").is_visible()


def test_a_server_that_hangs_is_noticed_and_its_request_given_up(new_page, server):
    new_page.clock.install()
    page = set_up(new_page, server)
    turn = begin_endless(page)
    with suspended(psutil.Process(server.process.pid)):
        expect(page.locator("#status")).to_have_text("No connection", timeout=15_000)
        expect(turn.locator(".state")).to_have_text("The server is not answering")
        page.clock.run_for(60_000)
        expect(turn.locator(".error")).to_have_text("The server has not answered for 60 seconds.")
    expect(page.locator("#send")).to_be_enabled()
    server.wait_until_idle()


def test_a_dead_stage_is_told_from_a_drain_and_from_a_stop(page, server):
    status, turn = page.locator("#status"), begin_endless(page)
    server.stub("bagel_dit").kill()
    expect(turn.locator(".error")).to_contain_text("The server failed, and your request is not at fault.")
    expect(status).to_have_text("Restarting")
    expect(status).to_contain_text("Demo model", timeout=180_000)

    turn = begin_endless(page)
    server.process.terminate()
    expect(status).to_have_text("Shutting down")
    expect(page.locator("#server-notice")).to_contain_text("takes no new ones")
    expect(page.locator("#send")).to_be_disabled()
    press(turn, "Cancel")
    assert server.process.wait(100) == 0
    expect(status).to_have_text("No connection", timeout=10_000)
    expect(page.locator("#send")).to_be_disabled()
