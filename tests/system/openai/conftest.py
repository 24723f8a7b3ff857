import os

import pytest

from tests.openai_routes.support import FLAGS, KEY, OpenAIServer
from tests.support import reference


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
    with OpenAIServer("--model", reference.CHECKPOINT, *FLAGS) as server:
        yield server
