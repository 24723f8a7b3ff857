"""What the authors' code computes, through `Pipeline` and the fused kernels."""

import os

import pytest

from tests.gpu.support import skip_unless_it_has
from tests.support import reference
from triton_omni import Pipeline

# The interpreter takes minutes for the others. ALL_CASES=1 runs them there too.
SMALL = ["text_to_image", "edit_resized", "describe"]


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("dtype", "kernels", "ar_device"),
    [
        ("float32", "fused", None),
        ("bfloat16", "fused", None),
        ("float32", "plain", None),
        ("bfloat16", "plain", None),
        ("float32", "auto", "cpu"),
    ],
)
def test_the_reference_cases(device, dtype, kernels, ar_device, record_property):
    if device.type == "cpu" and (dtype, kernels) != ("float32", "fused"):
        pytest.skip("there is no GPU")
    names = list(reference.CASES) if device.type == "cuda" or os.environ.get("ALL_CASES") else SMALL
    with Pipeline(reference.CHECKPOINT, dtype=dtype, kernels=kernels, ar_device=ar_device) as pipeline:
        results = {name: pipeline.generate(**reference.request(name)) for name in names}
        if names != SMALL and dtype == "float32":
            for name in reference.INTERLEAVED:
                reference.assert_parts_match(name, pipeline.generate(**reference.request(name)))
    same = [name for name in names if reference.assert_matches(name, results[name], dtype)]
    errors = [reference.latent_error(name, results[name].latent) for name in same if results[name].image]
    ran = results["text_to_image"].info["fingerprint"]["kernels"]
    found = (
        f"{len(same)} of {len(names)} texts the same; pictures within {min(errors):.2g} to {max(errors):.2g}"
    )
    record_property(f"{dtype}, {ran}", found)
    assert ran == ("ar: plain; dit: fused" if ar_device else kernels)
    assert len(names) - len(same) <= 5, "rounding may change the text of a few cases, not of most"


@pytest.mark.parametrize(("quantize", "limit"), [("int8", 0.08), ("fp8", 0.25)])
def test_eight_bits_are_as_near_fused_as_plain(device, quantize, limit, record_property):
    skip_unless_it_has(device, quantize)
    errors = {}
    for kernels in "plain", "fused":
        with Pipeline(reference.CHECKPOINT, quantize=quantize, kernels=kernels) as pipeline:
            result = pipeline.generate(**reference.request("text_to_image"))
        errors[kernels] = reference.latent_error("text_to_image", result.latent)
    record_property(f"{quantize}, one picture", ", ".join(f"{name} {e:.2g}" for name, e in errors.items()))
    assert errors["fused"] < min(limit, 1.5 * errors["plain"])
