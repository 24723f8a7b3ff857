"""A batch's folder holds the outputs of one model, and of the source images that it records."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from PIL import Image

from tests.support import reference, small
from tests.support.batches import STORED, URL, made, outputs, results, run, run_with
from triton_omni import Pipeline
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.settings.config_file import read_config_file

OUT = Path("out")
FLAGS = ["--out", OUT, "--seed=1", "--width=16", "--height=16", "--num-inference-steps=2"]
# Neither is an edit, which takes the reference model a second.
LINES = (
    '{"prompt": "a cat", "return_latent": true}\n{"prompt": "a dog", "lora": "ink", "output_format": "jpeg"}'
)
SETTINGS = {"model": "checkpoint", "dtype": "float32", "lora": "ink=ink"}


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    """The working folder is the one in which the stored batch was made."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "work"))
    shutil.copytree(reference.CHECKPOINT, "checkpoint")
    assert read_config_file(Path("config.yaml")) == SETTINGS


@pytest.fixture(params=["private", "url"])
def batch(request):
    def batch(lines=None, **changes):
        """Return how many outputs it made."""
        settings = SETTINGS | changes
        Path("config.yaml").write_text(json.dumps(settings))
        server = URL if request.param == "url" else "--config=config.yaml"
        arguments = ["-" if lines else "lines.jsonl", server, *FLAGS]
        return made(run("batch", lambda: Pipeline(**settings), *arguments, input=lines))

    return batch


def change_a_number(file, offset):
    with Path(file).open("r+b") as weights:
        weights.seek(offset, 0 if offset >= 0 else 2)
        byte = weights.read(1)[0]
        weights.seek(-1, 1)
        weights.write(bytes([byte ^ 1]))


def change_weights(folder="checkpoint", *, in_the_sample):
    tensor = Checkpoint(Path(folder)).tensors["language_model.model.embed_tokens.weight"]
    before = Checkpoint(Path(folder)).fingerprint
    change_a_number(tensor.file, tensor.offsets.start + (0 if in_the_sample else 5000))
    assert (Checkpoint(Path(folder)).fingerprint[:16] != before[:16]) == in_the_sample


def test_a_released_folder_opens_whole_and_is_then_bound_to_every_byte(batch, caplog):
    assert [batch(), batch()] == [0, 0]
    assert caplog.text.count("outputs record only a sample of their weights") == 1
    assert outputs(OUT) == outputs(STORED / "out")
    for part in "", "replaced":
        expected = results(STORED / "out" / part)
        for record in expected:
            record["info"]["fingerprint"]["weights"] = Checkpoint(reference.CHECKPOINT).fingerprint
        assert results(OUT / part) == expected

    change_weights(in_the_sample=False)
    assert batch(LINES) == 2
    assert batch(LINES.replace('"prompt"', '"seed": 2, "prompt"')) == 2  # nor do those in replaced/ return
    assert batch(model=str(reference.CHECKPOINT)) == 0
    assert set(outputs(OUT).values()) >= set(outputs(STORED / "out").values())


def test_a_released_folder_is_not_bound_to_a_fine_tune_that_shares_its_sample(batch):
    change_weights(shutil.copytree("checkpoint", "tuned"), in_the_sample=False)
    assert batch(LINES, model="tuned") == 2


def test_new_weights_under_the_same_path_make_every_line_again(batch):
    change_weights(in_the_sample=True)
    assert [batch(LINES), batch(LINES)] == [2, 0]
    weights = {record["info"]["fingerprint"]["weights"] for record in results(OUT)}
    assert weights == {Checkpoint(Path("checkpoint")).fingerprint}
    assert set(outputs(OUT / "replaced").values()) == set(outputs(STORED / "out").values())


@pytest.mark.parametrize(
    "change", [{"dtype": "bfloat16"}, {"quantize": "int8"}, {"merge_lora": "ink"}], ids=str
)
def test_another_precision_or_a_merged_adapter_makes_every_line_again(batch, change):
    assert batch(LINES, **change) == 2


def test_an_adapter_with_other_contents_makes_only_its_own_pictures_again(batch):
    before = results(OUT)
    change_a_number("ink/adapter_model.safetensors", -2)
    assert batch() == 1
    pairs = zip(before, results(OUT), strict=True)
    assert [old["info"]["request_id"] == new["info"]["request_id"] for old, new in pairs] == [1, 0, 1, 1]


def test_other_paths_another_version_and_an_unused_adapter_make_nothing_again(batch, monkeypatch):
    monkeypatch.setattr("triton_omni.bagel.files.checkpoint.__version__", "99")
    Path("checkpoint").rename("moved")
    Path("ink").rename("pen")
    assert batch(model="moved/", dtype="FP32", lora="ink=pen,other=pen") == 0


def test_a_finished_batch_starts_no_private_server():
    assert made(run("batch", pytest.fail, "lines.jsonl", "--config=config.yaml", *FLAGS)) == 0


def test_a_model_that_cannot_load_leaves_the_folder_alone():
    Path("checkpoint/tokenizer.json").write_text("{")
    done = run("batch", pytest.fail, "lines.jsonl", "--config=config.yaml", *FLAGS)
    assert "tokenizer.json" in str(done.exception)
    assert results(OUT) == results(STORED / "out")


def test_the_lines_of_an_adapter_that_has_gone_fail(small_pipeline):
    done = run_with(small_pipeline, "batch", "-", *FLAGS, input=LINES)
    assert str(done.exception) == "1 of 2 lines failed"
    assert "this server has no adapters" in results(OUT)[1]["error"]


@pytest.mark.parametrize("change", ["weights", "adapter"])
def test_a_model_that_changes_during_a_run_ends_it(change):
    shutil.rmtree(OUT)
    shutil.copytree("ink", "pen")
    change_a_number("pen/adapter_model.safetensors", -2)
    other = {"merge_lora": "ink"} if change == "weights" else {"lora": "ink=pen"}
    arguments = ["batch", "-", *FLAGS, "--lora=ink", "--concurrency=1"]
    with Pipeline(**SETTINGS) as old, Pipeline(**SETTINGS | other) as new:

        def generate(text_input, **inputs):
            return (new if text_input == "last" else old).generate(text_input, **inputs)

        done = run_with(SimpleNamespace(generate=generate), *arguments, input="first\nlast")
        assert done.exit_code == 1
        assert "the server's model changed during the run" in str(done.exception)
        assert ["file" in record for record in results(OUT)] == [True, False]
        assert len(outputs(OUT)) == 1
        assert made(run_with(new, *arguments, input="first\nlast")) == 2


def test_a_source_that_changes_during_a_run_is_not_recorded_as_the_old_one(small_pipeline):
    original, lines = (
        Path("source.png").read_bytes(),
        '{"prompt": "first"}\n{"prompt": "b", "image": "source.png"}',
    )

    def generate(text_input, **inputs):
        if text_input == "first":
            small.noise_image().save("source.png")
        return small_pipeline.generate(text_input, **inputs)

    arguments = ["batch", "-", *FLAGS, "--concurrency=1"]
    done = run_with(SimpleNamespace(generate=generate), *arguments, input=lines)
    Path("source.png").write_bytes(original)
    assert made(run_with(small_pipeline, *arguments, input=lines)) == 1
    assert "line 2: invalid_argument: images[0]: source.png has changed" in done.stderr
    expected = small_pipeline.generate("b", original, seed=1, width=16, height=16, num_inference_steps=2)
    with Image.open(OUT / results(OUT)[1]["file"]) as picture:
        assert picture.tobytes() == expected.image.tobytes()


def test_like_warns_of_a_released_picture_only_with_other_weights(small_pipeline):
    def warns(pipeline, picture, *flags):
        done = run("generate", lambda: nullcontext(pipeline), "--like", picture, "-o", "again", *flags)
        assert done.exit_code == 0, repr(done.exception)
        return "was made by another model" in done.stderr

    png, jpeg, webp, _ = (OUT / record["file"] for record in results(OUT))
    with Pipeline(**SETTINGS, kernels="plain") as same:
        assert not (warns(same, png) or warns(same, jpeg) or warns(same, webp, "--image=source.png"))
    assert warns(small_pipeline, png)
