import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import reference
from tests.system.openai.support import FLAGS, HUB_ID, KEY, ORIGIN, OpenAIServer


@pytest.fixture(scope="package")
def server(small_checkpoint):
    """It has a key, and limits that are quick to reach."""
    limits = (
        "--max-image-requests=3",
        "--max-images=3",
        "--max-image-bytes=100000",
        "--max-text-bytes=20000",
    )
    env = {**os.environ, "TRITON_OMNI_API_KEY": KEY}
    with OpenAIServer("--model", small_checkpoint, *FLAGS, *limits, key=KEY, env=env) as server:
        yield server


@pytest.fixture(scope="package")
def keyless_server():
    names = (f"--served-model-name={HUB_ID}", "--served-model-name=gpt-image-1", f"--allowed-origin={ORIGIN}")
    with OpenAIServer("--model", reference.CHECKPOINT, *FLAGS, *names) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    # The headless shell opens a page in a fraction of the time, as it has no user interface to load.
    names = [os.environ["CHROMIUM"]] if "CHROMIUM" in os.environ else ["chromium-headless-shell", "chromium"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("no browser: put chromium on PATH, or set CHROMIUM to one")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-gpu", "--no-proxy-server"])
