import os

import pytest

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
