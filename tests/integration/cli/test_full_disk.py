"""`batch` and `generate` on a disk that really is full: a small one, in a mount namespace of its own."""

import itertools
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.support.batches import made, outputs, results, run_with
from triton_omni import Result, SetupError
from triton_omni.api.request import parse_request

PAGE = os.sysconf("SC_PAGESIZE")
MOUNT = f'mount -t tmpfs -o size={128 * PAGE},nr_inodes=64 tmpfs "$0" && echo mounted && exec cat'
LINES = "a\nb\nc"


@dataclass
class Painter:
    """All its files have one size, so only a record can tell them apart."""

    weights: str = "w"

    def generate(self, text_input, images=(), on_update=None, mask=None, **inputs):
        request = parse_request({"text_input": text_input, **inputs})
        info = {
            "request": request.model_dump(mode="json"),
            "seed": request.seed,
            "fingerprint": {"weights": self.weights, "dtype": "float32"},
            "latent_shape": [1, PAGE // 4],
        }
        file = f"{text_input} {request.seed} {self.weights}".encode().ljust(PAGE + 1)
        return Result.of(("." * (PAGE // 3), file), np.frombuffer(file[:PAGE], np.float32)[None], info)


@pytest.fixture
def disk(tmp_path):
    if not shutil.which("unshare"):
        pytest.skip("this machine has no unshare")
    command = ["unshare", "-rm", "sh", "-c", MOUNT, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("this machine allows no private mount namespace")
        disk = Path(f"/proc/{holder.pid}/root{tmp_path}")
        assert disk.stat().st_dev != tmp_path.stat().st_dev, "never fill the machine's own"
        yield disk


def leave_free(disk, count, unit="pages"):
    (filler := disk / "filler").mkdir()
    free = os.statvfs(disk)
    if unit == "pages":
        (filler / "0").write_bytes(bytes((free.f_bavail - count) * PAGE))
    else:
        for name in range(free.f_favail - count):
            (filler / str(name)).touch()


def batch(out, weights="w", seed=1, lines=LINES):
    flags = ["--out", out, f"--seed={seed}", "--no-metadata", "--concurrency=1"]
    return run_with(Painter(weights), "batch", "-", *flags, input=lines)


def assert_finished(out, weights="w", seed=1):
    for text, record in zip(LINES.split(), results(out), strict=True):
        expected = Painter(weights).generate(text, seed=seed)
        assert (out / record["file"]).read_bytes() == expected.image_bytes
        assert np.load(out / f"{record['file']}.npy").tobytes() == expected.latent.tobytes()


@pytest.mark.parametrize("unit", ["pages", "files"])
@pytest.mark.parametrize("taken_back", [False, True])
@pytest.mark.parametrize("other", [{"seed": 2}, {"weights": "x"}], ids=str)
def test_wherever_the_room_ends_a_batch_says_so_loses_nothing_and_resumes(disk, other, taken_back, unit):
    out = disk / "out"
    for count in itertools.count():
        for run in [other] * taken_back + [{}]:
            made(batch(out, **run))
        leave_free(disk, count, unit)
        done = batch(out, **other)
        shutil.rmtree(disk / "filler")
        if done.exit_code == 0:
            break
        assert isinstance(done.exception, SetupError)
        assert re.fullmatch(rf"cannot write {out}/\S+: No space left on device", str(done.exception))
        finished = 3 if taken_back else sum(is_of(record, **other) for record in results(out))
        assert made(batch(out)) == 0
        assert_finished(out)
        assert made(batch(out, **other)) == 3 - finished
        assert_finished(out, **other)
        assert not list(out.rglob(".*"))
        shutil.rmtree(out)
    assert count > 0
    assert_finished(out, **other)


def is_of(record, weights="w", seed=1):
    return (record["info"]["fingerprint"]["weights"], record["info"]["seed"]) == (weights, seed)


def test_the_room_may_end_as_the_records_are_sorted(disk):
    out, lines_at_failures = disk / "out", []
    for count in itertools.count():
        made(batch(out, lines="\nb\nc"))
        leave_free(disk, count)
        done = batch(out)
        shutil.rmtree(disk / "filler")
        if done.exit_code == 0:
            break
        assert str(done.exception).endswith("No space left on device")
        lines_at_failures.append([record["line"] for record in results(out)])
        assert made(batch(out)) == 3 - len(lines_at_failures[-1])
        assert_finished(out)
        shutil.rmtree(out)
    assert [2, 3, 1] in lines_at_failures


def test_a_finished_batch_needs_no_room(disk):
    assert made(batch(disk / "out")) == 3
    leave_free(disk, 0)
    assert made(batch(disk / "out")) == 0


@pytest.mark.parametrize("before", [{}, {"a.png": b"a picture", "a.png.npy": b"its latent"}], ids=len)
def test_generate_writes_all_of_its_files_or_changes_none(disk, before):
    (out := disk / "out").mkdir()
    for name, content in before.items():
        (out / name).write_bytes(content)
    for count in itertools.count():
        leave_free(disk, count)
        done = run_with(Painter(), "generate", "a", "-o", out / "a.png")
        shutil.rmtree(disk / "filler")
        if done.exit_code == 0:
            break
        assert outputs(out) == before
        assert re.fullmatch(r"cannot write \S+: No space left on device", str(done.exception))
    assert count > 1
    assert (out / "a.png").read_bytes() == Painter().generate("a").image_bytes


def test_generate_writes_through_a_link_and_into_a_pipe(tmp_path):
    expected = Painter().generate("a").image_bytes
    (longer := tmp_path / "longer").write_bytes(bytes(3 * PAGE))
    (tmp_path / "link").symlink_to(longer)
    os.mkfifo(tmp_path / "pipe")
    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDWR | os.O_NONBLOCK), "rb") as pipe:
        for name in "link", "pipe":
            assert run_with(Painter(), "generate", "a", "-o", tmp_path / name).exit_code == 0
        assert [longer.read_bytes(), pipe.read()] == [expected] * 2
