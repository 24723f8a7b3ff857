"""`--mask`, and a batch line's `mask`."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
from PIL import Image

from tests.integration.coordinator.test_masks import assert_only_marked_pixels_changed
from tests.support import small
from tests.support.batches import URL, made, results, run, run_with
from tests.support.picture_host import PictureHost, answer
from triton_omni import Pipeline

SOURCE, MASK = small.noise_image(1, (40, 24)), small.mask((40, 24), (0, 0, 9, 9))
FLAGS = ["--image=source.png", "--seed=1", "--num-inference-steps=2"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SOURCE.save("source.png")
    MASK.save("mask.png")


def test_a_masked_picture_can_be_repeated_only_with_a_mask(small_pipeline):
    run_with(small_pipeline, "generate", "a hat", *FLAGS, "--mask=mask.png", "--metadata", "-o", "a.png")
    with Image.open("a.png") as picture:
        assert_only_marked_pixels_changed(picture, SOURCE, MASK)
    again = ["--like=a.png", "--image=source.png", "--metadata", "-o", "b.png"]
    assert "give it with --mask" in str(run_with(small_pipeline, "generate", *again).exception)
    run_with(small_pipeline, "generate", *again, "--mask=mask.png")
    assert Path("b.png").read_bytes() == Path("a.png").read_bytes()


def test_the_flags_take_urls(small_pipeline, small_checkpoint):
    run_with(small_pipeline, "generate", "a hat", *FLAGS, "--mask=mask.png", "-o", "a.png")
    with (
        PictureHost() as host,
        Pipeline(small_checkpoint, dtype="float32", allowed_image_host=host.address) as fetching,
    ):
        source, mask = (host.offer(answer(small.as_file(each))) for each in (SOURCE, MASK))
        run_with(fetching, "generate", "a hat", *FLAGS[1:], "--image", source, "--mask", mask, "-o", "b.png")
    assert Path("b.png").read_bytes() == Path("a.png").read_bytes()


def test_a_batch_makes_a_line_again_when_its_mask_changes(small_pipeline):
    def batch(line, *flags):
        arguments = [URL, "-", "--out=out", *FLAGS, *flags]
        return made(run("batch", lambda: nullcontext(small_pipeline), *arguments, input=line))

    line = json.dumps({"prompt": "a hat", "mask": "mask.png"})
    assert (batch("a hat"), batch(line), batch("a hat", "--mask=mask.png")) == (1, 1, 0)
    (other := small.mask((40, 24), (20, 0, 40, 9))).save("mask.png")
    assert batch(line) == 1
    with Image.open(Path("out", results(Path("out"))[0]["file"])) as picture:
        assert_only_marked_pixels_changed(picture, SOURCE, other)
