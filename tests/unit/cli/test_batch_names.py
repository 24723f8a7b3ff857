"""`batch --n` and `--name-template`, and what they leave in the folder."""

import itertools
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.batches import made, outputs, results, run_with
from tests.support.image_forms import PNG
from triton_omni import Result
from triton_omni.api.request import parse_request

OUT = Path("out")
GENEVAL = "--name-template={index:05}/samples/{sample:05}.png"


class Painter:
    """A picture is its prompt and seed, so a file shows which request made it."""

    def __init__(self):
        self.seeds = itertools.count(100)

    def generate(self, text_input, images=(), mask=None, **inputs):
        request = parse_request({"text_input": text_input, **inputs})
        file = f"{text_input} {next(self.seeds) if request.seed is None else request.seed}".encode()
        latent = np.ones((int(request.return_latent), 1), np.float32)
        fingerprint = {"weights": "w", "dtype": "float32"}
        info = {"request": request.model_dump(mode="json"), "fingerprint": fingerprint}
        return Result.of(("text", file), latent, info | {"latent_shape": latent.shape})


@pytest.fixture
def batch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    painter = Painter()

    def batch(text, *flags):
        arguments = ["-", "--out", OUT, "--no-metadata", "--concurrency=1", *flags]
        return run_with(painter, "batch", *arguments, input=text)

    return batch


def rows(*objects):
    return "\n".join(map(json.dumps, objects))


def test_a_sample_has_the_seed_plus_its_number_and_an_index_counts_every_row(batch):
    done = batch("prompt,seed,tag\n\na,,x\nb,bad,y\n\nc,7,z", "--n=2", "--seed=1", GENEVAL)
    assert str(done.exception) == "2 of 6 samples failed"
    assert outputs(OUT) == {
        "00000/samples/00000.png": b"a 1",
        "00000/samples/00001.png": b"a 2",
        "00002/samples/00000.png": b"c 7",
        "00002/samples/00001.png": b"c 8",
    }
    assert [(each["line"], each.get("sample", 0), each.get("fields")) for each in results(OUT)] == [
        (3, 0, {"tag": "x"}),
        (3, 1, {"tag": "x"}),
        (4, 0, None),
        (6, 0, {"tag": "z"}),
        (6, 1, {"tag": "z"}),
    ]
    assert done.stderr.count("passed through to the results: ['tag']") == 1


def test_the_last_samples_seed_must_be_a_seed(batch):
    assert made(batch("a", "--n=2", f"--seed={2**63 - 2}")) == 2
    assert "with --n 3, it would pass" in batch("a", "--n=3", f"--seed={2**63 - 2}").stderr


@pytest.mark.parametrize("flags", [[], ["--seed=1"], [GENEVAL]], ids=str)
def test_raising_n_makes_only_the_new_samples(batch, flags):
    assert made(batch("a\nb", *flags)) == 2
    before = outputs(OUT)
    assert [made(batch("a\nb", "--n=3", *flags)) for _ in range(2)] == [4, 0]
    assert before.items() < outputs(OUT).items()
    assert len(set(outputs(OUT).values())) == 6


def test_fewer_samples_or_rows_leave_nothing_to_score_and_lose_nothing(batch):
    made(batch("a\nb\nc", "--n=2", GENEVAL))
    (OUT / "00001/metadata.jsonl").write_text("theirs")
    before = outputs(OUT)
    (OUT / "00000/samples/.00000.png.7.partial").touch()
    assert made(batch("c", GENEVAL)) == 0
    left = {str(path.relative_to(OUT)) for path in OUT.glob("0*/**/*")} | {p.name for p in OUT.glob("0*")}
    assert left == {"00000", "00000/samples", "00000/samples/00000.png", "00001", "00001/metadata.jsonl"}
    assert outputs(OUT)["00000/samples/00000.png"] == b"c 105"
    assert made(batch("a\nb\nc", "--n=2", GENEVAL)) == 0
    assert outputs(OUT) == before


def test_another_template_renames_outputs_with_what_lies_beside_them(batch):
    flags = ["--seed=1", "--return-latent", "--output-format=jpeg"]
    made(batch("a", *flags))
    assert made(batch("a", *flags, "--name-template=./x.y/{prompt}_{index:0>3}.JPG")) == 0
    assert sorted(outputs(OUT)) == ["x.y/a_000.JPG", "x.y/a_000.JPG.npy"]


def test_an_interleaved_answer_keeps_its_pictures_apart_from_outputs_with_such_names(batch):
    answer = ["--modality=interleaved", "--seed=9"]
    made(batch("a", *answer, "--name-template=x/0.txt"))
    made(batch("a", "--n=2", "--seed=1", "--name-template=x/0.{sample}.png"))
    assert made(batch("a", *answer, "--name-template=x/0.txt")) == 0
    assert (OUT / "x/0.1.png").read_bytes() == b"a 9"
    assert made(batch("a", "--n=2", "--seed=1", "--name-template={sample}.png")) == 0
    assert made(batch("a", *answer, "--name-template=y.txt")) == 0
    assert (OUT / "y.1.png").read_bytes() == b"a 9"


def test_a_field_names_an_output_and_changing_one_only_updates_the_record(batch):
    for fields, name in ({"id": "7", "index": "x"}, "x/007.webp"), ({"id": 7.0, "index": 1}, "1/007.webp"):
        done = batch(rows({"Prompt": "a", **fields}), "--name-template={fields.index}/{id:03}.webp")
        (record,) = results(OUT)
        assert (made(done), record["file"], record["fields"]) == (name == "x/007.webp", name, fields)
        assert record["info"]["request"]["output_format"] == "webp"
    assert made(batch(rows({"prompt": "a", "tag": [1]}), "--name-template=1/007.webp")) == 0
    assert results(OUT)[0]["fields"] == {"tag": [1]}


def test_foreign_files_with_an_outputs_names_are_set_aside(batch):
    OUT.mkdir()
    (OUT / "0.png").write_text("theirs")
    (OUT / "1.png.npy").write_text("their latent")
    (OUT / "2.png").symlink_to("../elsewhere")
    assert made(batch("a\nb\nc", "--return-latent", "--name-template={index}.png")) == 3
    assert outputs(OUT / "replaced") == {"0.png": b"theirs", "1.png.npy": b"their latent"}
    assert (OUT / "replaced/2.png").is_symlink()


@pytest.mark.parametrize(
    ("template", "ids", "cause"),
    [
        ("../{index}.png", "ab", "inside --out"),
        ("{id}/{index}.png", ["a", ".."], "inside --out"),
        ("/{index}.png", "ab", "inside --out"),
        ("a\\{index}.png", "ab", "inside --out"),
        ("{id}.png", ["a", "../b"], "cannot be in a name"),
        ("{id}.png", ["a", None], "cannot be in a name"),
        ("link/{index}.png", "ab", "is a link or a file"),
        ("source.png/{index}.png", "ab", "is a link or a file"),
        ("{id}.png", ["a", "folder"], "a folder has that name"),
        ("{id}.png", ["a", "source"], "'source.png' is a source picture"),
        ("{index.real}.png", "ab", "has only"),
        ("{id[0]}.png", "ab", "has only"),
        ("{}.png", "ab", "has only"),
        ("{index:0999999999}.png", "ab", "padded with zeros"),
        ("{index!r}.png", "ab", "padded with zeros"),
        ("{index.png", "ab", "expected '}'"),
        ("{id}.png", ["a", "猫" * 80], "longer than"),
        ("{index}", "ab", "must end in"),
        ("{index}.TXT", "ab", "must end in"),
        ("{index}.txt", "ab", "make a .png file"),
        ("{sample}.png", "ab", "so would another, of line 1"),
        ("{id}.png", "aA", "so would another, of line 1"),
        ("{id}.png", ["é", "e\u0301"], "so would another, of line 1"),
        ("Replaced/{index}.png", "ab", "batch's own"),
        ("results.jsonl/{index}.png", "ab", "batch's own"),
    ],
)
def test_a_name_that_cannot_be_is_refused_before_any_work(batch, tmp_path, template, ids, cause):
    (OUT / "folder.png").mkdir(parents=True)
    (OUT / "link").symlink_to(tmp_path)
    (OUT / "source.png").write_bytes(PNG)
    text = rows(*({"prompt": "a", "id": each, "image": "out/source.png"} for each in ids))
    assert cause in str(batch(text, f"--name-template={template}").exception)
    assert sorted(path.name for path in OUT.iterdir()) == ["folder.png", "link", "source.png"]


def test_samples_formats_and_an_answers_pictures_must_agree_with_the_names(batch):
    assert "add {sample}" in str(batch("a", "--n=2", "--name-template={index}.png").exception)
    assert "make a .webp" in str(batch("a", "--output-format=webp", "--name-template=a.png").exception)
    text = rows(
        {"prompt": "a", "name": "a.txt", "modality": "interleaved"}, {"prompt": "b", "name": "a.1.png"}
    )
    assert "lines 1 and 2 would both need 'a.1.png'" in str(batch(text, "--name-template={name}").exception)


@pytest.mark.parametrize(
    ("source", "name", "modality"),
    [
        ("base.png", "edit.png", "image"),
        ("page.1.png", "page.txt", "text"),
        ("link.png", "link.png", "image"),
    ],
)
def test_a_source_is_not_moved_aside(batch, source, name, modality):
    made(batch("a", "--name-template=base.png"))
    for each in "base.png", "page.1.png":
        (OUT / each).write_bytes(PNG)
    Path("real.png").write_bytes(PNG)
    (OUT / "link.png").symlink_to("../real.png")
    done = batch(
        rows({"prompt": "b", "image": f"out/{source}", "modality": modality}), f"--name-template={name}"
    )
    assert f"'{source}' is a source picture" in str(done.exception)
    assert not (OUT / "replaced").exists()


def test_outputs_that_stay_aside_are_counted(batch, caplog):
    for text in "a\nb\nc", "c\nb\na":
        made(batch(text, GENEVAL))
    assert "moved" not in caplog.text
    made(batch("a", GENEVAL))
    assert "moved to out/replaced: 2" in caplog.text


def test_a_record_cannot_name_a_file_behind_a_link(batch):
    made(batch("a", "--name-template=x/0.png"))
    (OUT / "x").rename("elsewhere")
    (OUT / "x").symlink_to("../elsewhere")
    assert "is not a batch's" in str(batch("b").exception)
    assert Path("elsewhere/0.png").exists()


def test_a_run_that_is_killed_at_any_move_loses_nothing_and_misnames_nothing(batch, monkeypatch):
    flags, replace = ["--seed=1", GENEVAL], Path.replace
    for limit in itertools.count():
        made(batch("a\nb", "--n=2", *flags))
        moves = itertools.count()

        def dying(path, target, moves=moves, limit=limit):
            if next(moves) == limit:
                raise KeyboardInterrupt
            return replace(path, target)

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", dying)
            if batch("b\na\nc", *flags).exit_code == 0:
                break
        assert made(batch("b\na", "--n=2", *flags)) == 0
        assert [(OUT / each["file"]).read_text() for each in results(OUT)] == ["b 1", "b 2", "a 1", "a 2"]
        shutil.rmtree(OUT)
    assert limit > 8


def test_pictures_that_an_evaluator_would_score_with_the_outputs_are_remarked(batch):
    assert "did not make" not in batch("a", GENEVAL).stderr
    (OUT / "00000/samples/00003.png").write_text("theirs")
    assert "among the outputs: 1, as 'out/00000/samples/00003.png'" in batch("a", GENEVAL).stderr


def test_repeated_prompts_with_one_seed_get_one_note(batch):
    notes = [line for line in batch("a\nb\na\na\nb", "--seed=1").stderr.splitlines() if "--n" in line]
    assert [note.startswith("line 3 repeats the inputs and seed of line 1") for note in notes] == [True]
    assert "--n" not in batch("a\na").stderr + batch("a\nb", "--seed=1", "--n=2").stderr
