"""`batch`, `generate --like` and a client that waits, against real servers."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from click.testing import CliRunner
from PIL import Image

from tests.support import small
from tests.support.batches import STORED, results
from tests.support.server import COMMAND, free_ports, run_command, wait_until
from triton_omni.cli.batch.command import batch as batch_command
from triton_omni.cli.generate import generate

QUICK = {"num_inference_steps": 2, "width": 16, "height": 16}
FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in QUICK.items()]


def pixels(path):
    with Image.open(path) as image:
        return image.tobytes()


def refusals(server):
    return server.metrics().get('requests_total{modality="image",outcome="overloaded"}', 0)


def invoke(command, *arguments, **options):
    """In this process, as starting one takes longer than its requests."""
    return CliRunner().invoke(command, list(map(str, arguments)), **options)


@pytest.fixture
def batch(small_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def batch(text, *flags, url=small_server.http):
        return invoke(batch_command, "-", "--out", tmp_path / "out", "--url", url, *FLAGS, *flags, input=text)

    return batch


def test_200_prompts_that_are_killed_half_way_finish_on_the_second_run(
    small_server, small_pipeline, tmp_path
):
    """Its 64 threads are twice as many as the server admits, so `Client` must wait too."""
    prompts, out = [f"picture {200 - index}" for index in range(200)], tmp_path / "out"
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))
    flags = ["--out", out, "--url", small_server.grpc, "--seed=1", "--concurrency=64", *FLAGS]
    arguments, refused = ["batch", tmp_path / "prompts.txt", *flags], refusals(small_server)
    with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.DEVNULL) as first:
        try:
            wait_until(lambda: len(list(out.glob("*.png"))) >= 100, 200)
        finally:
            first.kill()
    rows = (out / "results.jsonl").read_bytes().split(b"\n")[:-1]
    assert 99 <= len(rows) < 200
    unrecorded = len(list(out.glob("*.png"))) - len(rows)  # one, if the kill fell between two writes
    (out / "results.jsonl").write_bytes(b"\n".join([*rows, b'{"line":7,"fi']))  # as if it fell in one
    (out / ".000007-picture.png.1.partial").touch()

    second = run_command(*arguments)
    assert second.returncode == 0, second.stderr
    assert "200/200" in second.stderr
    assert f"{200 - len(rows)} made and {len(rows)} kept" in second.stderr
    records = results(out)
    assert all(json.loads(row) in records for row in rows)  # with their request ids
    assert [record["info"]["request"]["text_input"] for record in records] == prompts
    names = [*(record["file"] for record in records), *["replaced"] * unrecorded, "results.jsonl"]
    assert sorted(path.name for path in out.iterdir()) == names
    wait_until(lambda: refusals(small_server) > refused)
    for prompt, record in list(zip(prompts, records, strict=True))[::10]:
        assert (
            pixels(out / record["file"]) == small_pipeline.generate(prompt, seed=1, **QUICK).image.tobytes()
        )


def test_json_lines_with_bad_ones_among_them(batch, small_pipeline, tmp_path):
    pillow_heif.from_pillow(small.noise_image()).save(source := tmp_path / "source.heic")
    edit = {"text_input": "../redder", "seed": 2, "return_latent": True, "output_format": "webp"}
    chat = {"text_input": "hello", "modality": "text", "max_tokens": 5}
    rows = [
        {**edit, "images": ["source.heic"]},
        {"text_input": "a", "kv_transfer_token": "a b"},
        {"seed": 1},
        chat,
    ]
    done = batch("\n".join(map(json.dumps, rows)), "--seed=1", "--cache-salt=hunter2")
    assert (done.exit_code, str(done.exception)) == (1, "2 of 4 lines failed")
    assert "line 2: invalid_argument: kv_transfer_token is 'a b'" in done.stderr
    assert "line 3: invalid_argument: text_input is required" in done.stderr
    out = tmp_path / "out"
    records = results(out)
    assert ["error" in record for record in records] == [False, True, True, False]
    expected = small_pipeline.generate(images=source, **edit, **QUICK)
    assert pixels(out / records[0]["file"]) == expected.image.tobytes()
    assert np.load(out / f"{records[0]['file']}.npy").tolist() == expected.latent.tolist()
    assert (out / records[3]["file"]).read_bytes() == small_pipeline.generate(**chat).text.encode()
    assert not any(b"hunter2" in path.read_bytes() for path in out.iterdir())


def test_like_repeats_a_picture_and_flags_override(batch, small_server, small_pipeline, tmp_path):
    assert batch("a 猫", "--cfg-interval", 0, 1, "--cfg-text-scale=2.5").exit_code == 0
    (record,) = results(tmp_path / "out")
    picture = tmp_path / "out" / record["file"]
    like = [generate, "--url", small_server.http, "--like", picture, "-o", tmp_path / "again.png"]
    assert invoke(*like, "--metadata").exit_code == 0
    assert (tmp_path / "again.png").read_bytes() == picture.read_bytes()

    info = json.loads(invoke(*like, "a dog", "--think", "--max-tokens=3", "--json").stdout)
    changes = {"text_input": "a dog", "think": True, "max_tokens": 3, "kv_transfer_criteria": "special_token"}
    assert info["request"] == record["info"]["request"] | changes | {"cache_salt": ""}
    expected = small_pipeline.generate(**info["request"])
    assert ((tmp_path / "again.png").read_bytes(), info["text"]) == (expected.image_bytes, expected.text)


def test_a_server_with_other_weights_makes_a_folder_again(batch, small_pipeline, tmp_path):
    out = shutil.copytree(STORED / "out", tmp_path / "out")
    old = (picture := out / results(out)[0]["file"]).read_bytes()
    runs = [batch("a cat", "--seed=1", "--return-latent").stderr for _ in range(2)]
    assert ("1 made and 0 kept" in runs[0], "0 made and 1 kept" in runs[1]) == (True, True)
    assert pixels(picture) == small_pipeline.generate("a cat", seed=1, **QUICK).image.tobytes()
    assert (out / "replaced" / picture.name).read_bytes() == old


def test_a_private_server_that_is_full_is_waited_for(small_checkpoint, small_pipeline, tmp_path):
    (file := tmp_path / "prompts.txt").write_text('a cat\na cat\na cat\n{"seed": 1}')
    flags = ["--out", tmp_path, "--model", small_checkpoint, "--seed=1", "--no-metadata", *FLAGS]
    done = run_command("batch", file, *flags, "--config=/dev/stdin", input="max_requests: 1\ndtype: FP32")
    assert done.returncode == 1
    assert done.stderr.endswith("triton-omni: error: 1 of 4 lines failed\n")
    expected = small_pipeline.generate("a cat", seed=1, **QUICK).image_bytes
    assert [path.read_bytes() for path in tmp_path.glob("*.png")] == [expected] * 3


@pytest.mark.parametrize("flags", [[], ["--json"]], ids=len)
def test_a_full_disk_behind_standard_output_is_one_line(small_server, flags):
    command = [*COMMAND, "generate", "a", "--modality=text", "--max-tokens=5", "--url", small_server.http]
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*command, *flags], stdout=full, stderr=subprocess.PIPE, text=True, timeout=200)
    error = "triton-omni: error: cannot write to standard output: No space left on device\n"
    assert (done.returncode, done.stderr) == (1, error)


def test_a_server_that_is_gone_ends_the_run(batch):
    done = batch("a\n" * 99, url=f"127.0.0.1:{free_ports(1)[0]}")
    assert "no answer from a triton-omni server" in str(done.exception)
    assert "triton-omni: line" not in done.stderr


INTERLEAVING = [
    "--modality=interleaved",
    "--draw-marker=\ufffd",
    "--max-tokens=12",
    "--temperature=50",
    "--seed=1",
]


def test_an_interleaved_answers_pictures_are_kept_moved_and_set_aside_with_it(batch, small_server, tmp_path):
    def contents(folder):
        return {path.name[7:]: path.read_bytes() for path in (tmp_path / folder).glob("0*")}

    assert batch("a maze", *INTERLEAVING).exit_code == 0
    (record,), made = results(tmp_path / "out"), contents("out")
    stem = record["file"][7:].removesuffix(".txt")
    assert sorted(made) == [f"{stem}.1.png", f"{stem}.2.png", f"{stem}.3.png", f"{stem}.txt"]
    assert (len(record["texts"]), "".join(record["texts"]).encode()) == (3, made[f"{stem}.txt"])

    like = invoke(
        generate, "--like", next(tmp_path.glob("out/*.2.png")), "-o", "a.png", "--url", small_server.grpc
    )
    assert like.stdout == "".join(f"{text}\n" for text in record["texts"])
    assert [*map(pixels, sorted(tmp_path.glob("a.*")))] == [*map(pixels, sorted(tmp_path.glob("out/*.png")))]

    fewer = invoke(
        generate,
        "a maze",
        *FLAGS,
        *INTERLEAVING,
        "--max-pictures=1",
        "-o",
        "a.png",
        "--url",
        small_server.grpc,
    )
    assert "a.2.png and any higher numbers are from an earlier answer" in fewer.stderr

    assert "0 made and 1 kept" in batch("\na maze", *INTERLEAVING).stderr
    assert contents("out") == made
    for lost in ".2.png", ".txt":
        (tmp_path / f"out/000002-{stem}{lost}").unlink()
        assert "1 made and 0 kept" in batch("\na maze", *INTERLEAVING).stderr
        assert contents("out") == made
    assert len(contents("out/replaced")) == 6
