"""The size and the quality of the file that comes back."""

import io

import pytest
from PIL import Image

from tests.support.workload import INTERLEAVED, PICTURE
from triton_omni import InvalidArgument


@pytest.mark.parametrize(
    ("size", "drawn"),
    [
        ((1536, 1024), (64, 48)),
        ((1024, 1792), (32, 64)),
        ((50, 50), (64, 64)),
        ((4096, 16), (64, 16)),
        ((32, 48), (32, 48)),
    ],
)
def test_any_size_is_the_models_own_resampled(small_pipeline, size, drawn):
    asked, own = (
        small_pipeline.generate(**{**PICTURE, "width": width, "height": height})
        for width, height in (size, drawn)
    )
    assert asked.image.size == size == (asked.info["request"]["width"], asked.info["request"]["height"])
    assert asked.info["drawn"] == own.info["drawn"] == {"width": drawn[0], "height": drawn[1]}
    assert asked.image.tobytes() == own.image.resize(size, Image.Resampling.BICUBIC).tobytes()


def test_an_interleaved_answer_reads_its_pictures_as_they_were_drawn(small_pipeline):
    asked, own = (small_pipeline.generate(**INTERLEAVED, width=side, height=side) for side in (100, 64))
    assert asked.texts == own.texts and len(own.files) > 1
    assert {part.size for part in asked.parts if not isinstance(part, str)} == {(100, 100)}


def test_a_size_past_the_limit_is_refused(small_pipeline):
    with pytest.raises(InvalidArgument, match=r"height is 4097: .*4096"):
        small_pipeline.generate("a cat", height=4097)


@pytest.mark.parametrize("output_format", ["jpeg", "webp"])
@pytest.mark.parametrize("quality", [1, 100])
def test_output_compression_is_the_quality(small_pipeline, output_format, quality):
    small_pipeline.generate(**PICTURE).image.save(expected := io.BytesIO(), output_format, quality=quality)
    result = small_pipeline.generate(**PICTURE, output_format=output_format, output_compression=quality)
    assert result.image_bytes == expected.getvalue()
