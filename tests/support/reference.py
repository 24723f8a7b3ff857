"""The cases that BAGEL's authors' code computed; tests/reference/README.md describes them."""

import json
from itertools import zip_longest
from pathlib import Path

import numpy as np
from PIL import Image
from safetensors.numpy import load_file

FOLDER = Path(__file__).resolve().parents[1] / "reference"
CHECKPOINT = FOLDER / "checkpoint"
CASES = {case["name"]: case for case in json.loads((FOLDER / "cases.json").read_bytes())}
INTERLEAVED = {case["name"]: case for case in json.loads((FOLDER / "interleaved.json").read_bytes())}
BENCHMARKS = {case["name"]: case for case in json.loads((FOLDER / "benchmarks.json").read_bytes())}
TRANSFER_CASES = [name for name in CASES if name.startswith("transfer_")]
TOLERANCES = {"float32": 1e-4, "bfloat16": 0.04}
# For a test whose subject is not the model's maths: guidance, an edit after a thought, and a question.
SAMPLE = ["negative_prompt", "edit_think", "describe"]
# The tokens at which float32's two best logits are within 0.35, about twice the most that bfloat16 moves one.
# Only there may bfloat16 take another turn.
# A token is a character here. The cases that are not named share one thought, with a tie at its start.
_NEAR_TIES = {
    "edit_think": {1, 8},
    "describe": set(),
    "describe_think": {11, 12, 16, 20},
    "chat": {0, 4, 8, 9, 10, 14, 30, 32, 46, 50, 61},
}


def request(name):
    """The keyword arguments of `generate` for a case."""
    inputs = (CASES | INTERLEAVED | BENCHMARKS)[name]["request"]
    images = [(FOLDER / path).read_bytes() for path in inputs.get("images", [])]
    return {**inputs, "images": images, "return_latent": True}


def latent_error(name, latent):
    expected = load_file(FOLDER / "expected" / f"{name}.safetensors")["latent"]
    assert latent.shape == expected.shape
    return float(np.linalg.norm(latent - expected) / np.linalg.norm(expected))


def assert_parts_match(name, result):
    """Compare an interleaved answer in float32."""
    expected, rounds = INTERLEAVED[name]["parts"], result.info["rounds"]
    assert result.info["parts"] == ["text" if "text" in part else "image" for part in expected]
    assert result.parts[::2] == [part["text"] for part in expected[::2]]
    latents = np.split(result.latent, len(result.files) or 1)
    for number, (ours, theirs) in enumerate(zip(result.parts[1::2], expected[1::2], strict=True)):
        file = FOLDER / theirs["image"]
        assert np.abs(np.asarray(ours, int) - np.asarray(Image.open(file), int)).max() <= 2
        assert rounds[number]["branches"] == theirs["branches"]
        # A later picture follows one that was rounded to 8 bits, so only the first has the usual tolerance.
        if number == 0:
            assert latent_error(file.stem, latents[0]) <= TOLERANCES["float32"]


def assert_matches(name, result, dtype):
    """Return whether the numbers could be compared: in bfloat16, greedy text may take another turn."""
    expected = CASES[name]["expected"]
    same_text = result.text == expected.get("text", "")
    if dtype == "float32":
        assert result.text == expected.get("text", "")
    if not same_text:
        pairs = enumerate(zip_longest(result.text, expected.get("text", "")))
        turn = next(index for index, (ours, theirs) in pairs if ours != theirs)
        assert turn in _NEAR_TIES.get(name, {0}), f"{name}: {result.text!r} differs at a token that is no tie"
    if same_text or "width" not in expected:
        assert "gen" in result.info["branches"]
        for branch, sizes in result.info["branches"].items():
            assert sizes == expected["branches"][branch]
    if "width" not in expected:
        assert result.image is None
        assert result.text
        return same_text

    assert result.image.size == (expected["width"], expected["height"])
    if same_text:
        assert latent_error(name, result.latent) <= TOLERANCES[dtype]
    if dtype == "float32":
        picture = np.asarray(Image.open(FOLDER / "expected" / f"{name}.png"), int)
        assert np.abs(np.asarray(result.image, int) - picture).max() <= 1
    return same_text
