"""The reference cases under other settings than those of the smoke tests."""

import pytest

from tests.support import reference
from tests.support.server import Server


@pytest.fixture(scope="module")
def bfloat16_server():
    with Server("--model", reference.CHECKPOINT, "--dtype", "bfloat16") as server:
        yield server


@pytest.fixture(scope="module")
def synchronous_server():
    with Server("--model", reference.CHECKPOINT, "--dtype", "float32", "--no-async-scheduling") as server:
        yield server


@pytest.mark.parametrize("name", reference.TRANSFER_CASES)
def test_transfer_modes_with_synchronous_scheduling(synchronous_server, name):
    reference.assert_matches(name, synchronous_server.client.generate(**reference.request(name)), "float32")


def test_with_shared_weights_no_kv_passes_through_the_host():
    with Server("--model", reference.CHECKPOINT, "--dtype", "float32", "--share-weights") as server:
        for name in "edit_think", "describe", "describe":  # the last finds its picture in the span cache
            result = server.client.generate(**reference.request(name))
            reference.assert_matches(name, result, "float32")
        assert result.info["cached_tokens"]
        server.wait_until_idle()
        moved = [
            server.metrics()[f'kv_transfer_bytes_total{{direction="{way}"}}'] for way in ("load", "save")
        ]
        assert moved == [0, 0]


def test_bfloat16(bfloat16_server):
    with_other_text = []
    for name in reference.CASES:
        result = bfloat16_server.client.generate(**reference.request(name))
        assert result.info["fingerprint"]["dtype"] == "bfloat16"
        if not reference.assert_matches(name, result, "bfloat16"):
            with_other_text.append(name)
    assert len(with_other_text) <= 5, "rounding may change the text of a few cases, not of most"
