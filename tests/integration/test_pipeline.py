"""`Pipeline`, as Python callers use it."""

import gc
import weakref

import pytest
from PIL import Image

from tests.support.image_forms import BASE64, PNG, oriented
from tests.support.small import as_file, edit, noise_image
from tests.unit.settings.test_placement import MOONCAKE
from triton_omni import InvalidArgument, Pipeline, SetupError, StageFailed
from triton_omni.coordinator.image_decoder import ImageDecoder


def test_python_callers_can_give_paths_and_pillow_images(small_pipeline, tmp_path):
    (path := tmp_path / "turned.png").write_bytes(oriented(6))
    with Image.open(path) as opened:
        for source in (path, str(path), opened, BASE64.decode()):
            assert edit(small_pipeline, source) == edit(small_pipeline, PNG)


def test_closing_a_pipeline_frees_its_model(small_checkpoint):
    with Pipeline(small_checkpoint) as pipeline:
        model = weakref.ref(pipeline._coordinator._stages.dit._model)
    gc.collect()
    assert model() is None
    with pytest.raises(StageFailed, match="closed"):
        pipeline.generate("a cat")


@pytest.mark.parametrize(
    "values", [{"dit_url": "a:1", **MOONCAKE}, {"stages": "dit", **MOONCAKE}, {"dit_device": ["cpu", "cpu"]}]
)
def test_a_pipeline_names_what_needs_a_server(values):
    with pytest.raises(SetupError, match=f"{next(iter(values))} needs a server"):
        Pipeline(**values)


def test_a_file_that_is_cut_short_is_found_before_the_others_are_decoded(small_pipeline, monkeypatch):
    decoded, decode = [], ImageDecoder.decode
    monkeypatch.setattr(
        ImageDecoder, "decode", lambda *given: decoded.append(given[2].field) or decode(*given)
    )
    with pytest.raises(InvalidArgument, match=r"images\[1\] is damaged"):
        small_pipeline.generate("a cat", [as_file(noise_image(size=(8, 8))), PNG[:-500], PNG])
    assert decoded == ["images[1]"]
