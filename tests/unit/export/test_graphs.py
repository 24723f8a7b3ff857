"""The exported graphs against the modules that the DiT stage runs."""

import onnx
import pytest
import torch

from tests.support import reference
from tests.support.widening import session, widened
from triton_omni import SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.loading import loader
from triton_omni.bagel.model.models import ImageModel
from triton_omni.export.graphs import read_metadata, write_graphs
from triton_omni.export.vision_parts import vision_parts

CHECKPOINT = Checkpoint(reference.CHECKPOINT)
each_part = pytest.mark.parametrize("part", vision_parts(CHECKPOINT.config), ids=lambda part: part.name)


@pytest.fixture(scope="module")
def model():
    return loader.load(ImageModel, CHECKPOINT, torch.device("cpu"), torch.float32)


def error(runner, module, part, steps):
    shape = (1, part.channels, *(count * part.step for count in steps))
    x = torch.rand(shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
    with torch.no_grad():
        expected = module(x)
    actual = torch.from_numpy(runner.run(None, {"input": x.numpy()})[0])
    assert actual.shape == expected.shape
    return float((actual - expected).norm() / expected.norm())


@each_part
@pytest.mark.parametrize("steps", [(1, 1), (9, 5), (3, 64)], ids=str)
def test_onnxruntime_matches_pytorch(graphs, model, part, steps):
    runner = session(graphs / "float32" / f"{part.name}.onnx")
    found = error(runner, model.get_submodule(part.module), part, steps)
    print(f"{part.name} {steps}: relative error {found:.1e}")
    assert found < 2e-5


@each_part
def test_a_bfloat16_graph_holds_the_rounded_weights_and_the_same_maths(graphs, part):
    path = graphs / "bfloat16" / f"{part.name}.onnx"
    rounded = loader.load_part(CHECKPOINT, part.module, torch.bfloat16).float()
    assert error(session(widened(path)), rounded, part, (4, 3)) < 2e-5
    sizes = [(graphs / dtype / f"{part.name}.onnx.data").stat().st_size for dtype in ("bfloat16", "float32")]
    assert sizes[0] < 0.6 * sizes[1]


@each_part
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_graph_is_well_typed_and_marked(graphs, part, dtype):
    path = graphs / dtype / f"{part.name}.onnx"
    onnx.checker.check_model(path, full_check=True)
    marks = read_metadata(path)
    assert (marks.fingerprint, marks.dtype, marks.part) == (CHECKPOINT.fingerprint, dtype, part)


def test_the_transformer_is_not_read(tmp_path, monkeypatch):
    names, read = [], CHECKPOINT.read
    monkeypatch.setattr(CHECKPOINT, "read", lambda name: names.append(name) or read(name))
    write_graphs(CHECKPOINT, tmp_path, "float32")
    groups = {name.partition(".")[0] for name in names}
    assert groups == {"encoder", "decoder", "vit_model", "connector", "vit_pos_embed"}


@pytest.mark.parametrize("content", [b"", b"not protobuf"])
def test_a_foreign_file_is_named(tmp_path, content):
    (tmp_path / "vit.onnx").write_bytes(content)
    with pytest.raises(SetupError, match=r"vit\.onnx is not a graph that `triton-omni export` wrote"):
        read_metadata(tmp_path / "vit.onnx")
