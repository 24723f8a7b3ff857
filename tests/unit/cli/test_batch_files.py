"""Batch files as people save them, and the metadata of pictures."""

import io
import itertools
import json

import numpy as np
import pytest
from PIL import Image

from tests.support.image_forms import PNG, RGB
from triton_omni import Result, SetupError
from triton_omni.api import images
from triton_omni.api.request import CACHE_SCOPE, Request
from triton_omni.cli import metadata
from triton_omni.cli.batch.command import batch
from triton_omni.cli.batch.folder import open_folder
from triton_omni.cli.batch.identity import ModelIdentity
from triton_omni.cli.batch.lines import read_lines
from triton_omni.cli.generate import generate

PROMPTS = ["a café", "{red|blue} car", '"quoted", 猫\u2028犬', "[masterpiece] #1"]
SCOPE = dict.fromkeys(CACHE_SCOPE, "hunter2")
MODEL = ModelIdentity("w", "float32", {})


@pytest.fixture
def read(tmp_path):
    def read(content, name="prompts.txt", **defaults):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_lines(tmp_path / name, defaults, (), True)

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("form", [str, lambda text: json.dumps({"text_input": text}, ensure_ascii=False)])
def test_any_editors_file_gives_the_prompts_and_their_line_numbers(read, encoding, end, form):
    lines, errors = read("".join(f" {form(text)}\t{end}{end}" for text in PROMPTS).encode(encoding))
    assert {line.number: line.request.text_input for line in lines} == dict(
        zip((1, 3, 5, 7), PROMPTS, strict=True)
    )
    assert errors == {}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text_input": "a"', "not valid JSON"),
        (b"{'text_input': 'a'}", "not valid JSON"),
        (b"a cat", "not valid JSON"),
        (b'"a cat"', "must be an object"),
        (b'{"seed": 1}', "text_input is required"),
        (b'{"prompt": "a", "text_input": "b"}', "sets 'text_input' more than once"),
        (b'{"text_input": "a", "sed": 1}', "did you mean seed"),
        (b'{"text_input": "a", "seed": 1, "seed": 2}', "sets 'seed' more than once"),
        (b'{"text_input": "caf\\udce9"}', "must be valid UTF-8"),
        (b'{"text_input": "a", "images": ["none.png"]}', "none.png: No such file"),
        (b'{"text_input": "a", "images": ["\\u0000.png"]}', "cannot read"),
        (b'{"text_input": "a", "images": 1}', "images is 1"),
    ],
)
def test_a_bad_line_is_named_and_spoils_no_other(read, line, cause):
    lines, errors = read(b'{"text_input": "a"}\n' + line + b'\n{"text_input": "b"}')
    assert ([line.number for line in lines], list(errors)) == ([1, 3], [2])
    assert cause in errors[2]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("\n \n", "a.txt", "is empty"),
        ("a cat", "a.xlsx", "is a .xlsx file"),
        ("a cat\ncafé".encode("cp1252"), "a.txt", "line 2 is not UTF-8"),
        (json.dumps([{"text_input": "a"}], indent=1)[:-1], "a.txt", "not valid JSON"),
        (PNG, "a", "is not text"),
    ],
    ids=range(5),
)
def test_another_kind_of_file_is_refused_whole(read, content, name, cause):
    with pytest.raises(SetupError, match=cause):
        read(content, name)


def test_a_line_overrides_the_flags_and_finds_its_images_beside_the_file(read, tmp_path):
    turns = [{"role": "user", "content": "hello"}]
    row = json.dumps({"prompt": "a", "seed": 2, "width": None, "image": "源", "messages": turns})
    (tmp_path / "源").write_bytes(PNG)
    (line,), _ = read(row, seed="1", width="32")
    assert (line.request.seed, line.request.width, line.sources) == (2, 32, (tmp_path / "源",))
    assert json.loads(line.request.messages) == turns
    assert read(row, width=32, timeout_ms=9, think=False, **SCOPE)[0][0].digest == line.digest
    (tmp_path / "源").write_bytes(PNG + b"edited")
    assert read(row, width=32)[0][0].digest != line.digest


def test_previews_are_no_flag_and_a_line_that_asks_for_them_gets_none(read):
    for command in batch, generate:
        assert {"seed", "previews"} & {flag.name for flag in command.params} == {"seed"}
    (asking, plain), _ = read('{"prompt": "a", "previews": 3}\n{"prompt": "a"}')
    assert (asking.request.given(), asking.digest) == ({"text_input": "a"}, plain.digest)


@pytest.mark.parametrize(("encoding", "words"), [("utf-8", "café-猫-1"), ("ascii", "caf-1")])
def test_an_outputs_name_has_only_what_the_locale_can_spell(read, tmp_path, monkeypatch, encoding, words):
    monkeypatch.setattr("sys.getfilesystemencoding", lambda: encoding)
    (line,), _ = read("Café/猫 #1")
    with open_folder(tmp_path) as folder:
        folder.add(line, [PNG], result_of(line.request))
    assert (tmp_path / f"000001-{words}-{line.digest[:8]}.png").read_bytes() == PNG


def test_no_scope_of_the_cache_is_recorded(read, tmp_path):
    (line,), _ = read("a cat", **SCOPE)
    with open_folder(tmp_path) as folder:
        folder.add(line, [PNG], result_of(line.request))
    assert "hunter2" not in (tmp_path / "results.jsonl").read_text()


def result_of(request, weights="w"):
    fingerprint = {"version": "1", "weights": weights, "dtype": "float32", "kernels": "plain"}
    info = {"request": request.model_dump(mode="json"), "fingerprint": fingerprint}
    return Result.of((images.encode(RGB, request.output_format),), np.zeros((0, 1), np.float32), info)


@pytest.mark.parametrize("image_format", ["png", "jpeg", "webp"])
@pytest.mark.parametrize("text", ["a 猫\0", "odd", "triton-omni\0é" * 9000], ids=len)
def test_metadata_comes_back_without_the_scope_and_changes_no_pixel(tmp_path, image_format, text):
    request = Request(text_input=text, width=64, height=48, output_format=image_format, **SCOPE)
    result = result_of(request)
    (path := tmp_path / "picture").write_bytes(file := metadata.embed(result, request, 0)[0])
    assert Request(**metadata.read(path, False, False).request) == Request(
        **request.model_dump(exclude={*SCOPE})
    )
    assert b"hunter2" not in file
    assert Image.open(io.BytesIO(file)).tobytes() == result.image.tobytes()


def test_a_picture_knows_when_its_adapters_name_stands_for_another(tmp_path):
    request = Request(text_input="a", lora="ink")
    made, replaced, other = (result_of(request) for _ in range(3))
    for result, name, digest in (made, "ink", "1"), (replaced, "ink", "2"), (other, "film", "2"):
        result.info["lora"] = {"name": name, "digest": digest, "scale": 1.0}
    (path := tmp_path / "picture").write_bytes(metadata.embed(made, request, 0)[0])
    recipe = metadata.read(path, False, False)
    assert list(map(recipe.has_the_model_of, (made, replaced, other))) == [True, False, True]


@pytest.mark.parametrize("key", ["version", "weights", "dtype", "kernels"])
def test_a_picture_knows_another_model_from_another_version(tmp_path, key):
    result = result_of(request := Request(text_input="a"))
    (path := tmp_path / "picture").write_bytes(metadata.embed(result, request, 0)[0])
    result.info["fingerprint"][key] = "other"
    assert metadata.read(path, False, False).has_the_model_of(result) == (key == "version")


def test_a_picture_that_cannot_be_repeated_says_why(tmp_path):
    request = Request(text_input="a", messages="[]")
    file, path = metadata.embed(result_of(request), request, 2)[0], tmp_path / "picture"
    for content, has_images, cause in [
        (PNG, True, "carries no settings"),
        (file[:99], True, "are damaged"),
        (file, False, "give them with --image"),
        (file, True, "give them with --messages"),
    ]:
        path.write_bytes(content)
        with pytest.raises(SetupError, match=cause):
            metadata.read(path, has_images, False)


@pytest.fixture
def run(read, tmp_path):
    """A batch whose every output is another number. Return them in the lines' order."""
    numbers = itertools.count(10)

    def run(text, weights="w", **flags):
        with open_folder(tmp_path / "out") as folder:
            for line in folder.resume(read(text, **flags)[0], ModelIdentity(weights, "float32", {})):
                folder.add(line, [b"%d" % next(numbers)], result_of(line.request, weights))
            folder.sort()
        assert listed(tmp_path / "out") == pictures(tmp_path / "out")
        return pictures(tmp_path / "out")

    return run


def pictures(folder):
    return [int(path.read_bytes()) for path in sorted(folder.glob("*.png"))]


def listed(folder):
    rows = (folder / "results.jsonl").read_bytes().splitlines()
    return [int((folder / json.loads(row)["file"]).read_bytes()) for row in rows]


def test_a_second_run_does_only_what_is_missing_or_changed(run, tmp_path):
    assert run("twin\ntwin\nlost\ncut\nold") == [10, 11, 12, 13, 14]
    next(tmp_path.glob("out/*lost*")).unlink()
    next(tmp_path.glob("out/*cut*")).write_bytes(b"1")
    assert run("first\ntwin\ntwin\nlost\ncut\nnew") == [15, 11, 10, 16, 17, 18]
    assert pictures(tmp_path / "out/replaced") == [1, 14]


def test_a_line_that_moves_takes_its_latent_along_and_leaves_no_folder(run, tmp_path):
    run("a")
    (picture,) = tmp_path.glob("out/*.png")
    picture.with_suffix(".png.npy").touch()
    assert run("\na") == [10]
    moved = picture.name.replace("000001", "000002")
    assert sorted(path.name for path in tmp_path.glob("out/*")) == [moved, f"{moved}.npy", "results.jsonl"]


def test_a_run_with_a_wrong_flag_loses_nothing(run, tmp_path):
    assert [run("a\nb", seed=seed) for seed in (1, 2, 1)] == [[10, 11], [12, 13], [10, 11]]
    assert listed(tmp_path / "out/replaced") == [12, 13]


def test_each_models_outputs_survive_the_next_models(run, tmp_path):
    assert [run("a", name) for name in "abca"] == [[10], [11], [12], [10]]
    assert listed(tmp_path / "out/replaced") == [11, 12]
    next(tmp_path.glob("out/*.png")).unlink()
    assert run("a", "a") == [13]  # not another model's


def test_an_output_without_a_record_is_not_overwritten(run, tmp_path):
    for _ in range(3):
        run("a")
        (tmp_path / "out/results.jsonl").unlink()
    assert sorted(pictures(tmp_path / "out/replaced")) == [10, 11]


def test_one_batch_at_a_time_writes_to_a_folder(tmp_path):
    with open_folder(tmp_path), pytest.raises(SetupError, match="another batch"), open_folder(tmp_path):
        pass


@pytest.mark.parametrize("row", ['{"text_input": "a cat"}', '{"line":1,"file":"../000001-a.png"}\n'])
def test_results_that_are_not_a_batchs_are_left_alone(read, tmp_path, row):
    (tmp_path / "results.jsonl").write_text(row)
    with pytest.raises(SetupError, match="is not a batch's"), open_folder(tmp_path) as folder:
        folder.resume(read("a cat")[0], MODEL)
    assert (tmp_path / "results.jsonl").read_text() == row
