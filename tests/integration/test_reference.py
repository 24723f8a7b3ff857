"""The reference cases through `Pipeline`, under other settings than those of the smoke tests."""

import pytest

from tests.support import reference
from triton_omni import Pipeline


@pytest.mark.parametrize("name", reference.TRANSFER_CASES)
def test_transfer_modes_with_synchronous_scheduling(name):
    with Pipeline(reference.CHECKPOINT, dtype="float32", async_scheduling=False) as pipeline:
        reference.assert_matches(name, pipeline.generate(**reference.request(name)), "float32")


def test_bfloat16():
    with_other_text = []
    with Pipeline(reference.CHECKPOINT, dtype="bfloat16") as pipeline:
        for name in reference.CASES:
            result = pipeline.generate(**reference.request(name))
            assert result.info["fingerprint"]["dtype"] == "bfloat16"
            if not reference.assert_matches(name, result, "bfloat16"):
                with_other_text.append(name)
    assert len(with_other_text) <= 5, "rounding may change the text of a few cases, not of most"
