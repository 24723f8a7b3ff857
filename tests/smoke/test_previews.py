"""Previews through Triton."""

import json

import pytest

from tests.support import routes
from triton_omni import Client

INPUTS = {"text_input": "a cat", "seed": 3, "num_inference_steps": 9, "previews": 3}


def watch(bagel):
    updates = []
    result = bagel.generate(**INPUTS, on_update=updates.append)
    return [update for update in updates if update.event == "preview"], result.image_bytes


@pytest.mark.parametrize("port", ["http", "grpc"])
def test_a_client_sees_what_a_pipeline_sees(small_server, small_pipeline, port):
    previews, picture = watch(Client(getattr(small_server, port)))
    assert len(previews) == 3
    assert (previews, picture) == watch(small_pipeline)


def test_a_request_that_is_not_streamed_computes_none(small_server):
    status, body = routes.post(small_server.http, "/v2/models/bagel/generate", INPUTS)
    assert (status, json.loads(json.loads(body)["info"])["request"]["previews"]) == (200, 0)
