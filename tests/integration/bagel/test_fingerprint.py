"""The fingerprint covers every byte, is remembered, and is that of what a stage reads."""

import codecs
import os
import random
import shutil

import pytest

from tests.support import reference
from tests.support.edited_weights import negate_unsampled
from triton_omni import Pipeline, SetupError
from triton_omni.bagel.files import tensor_contents
from triton_omni.bagel.files.checkpoint import Checkpoint

ORIGINAL = "b9d544f9b80ac725838404c3c1e8415e"  # stored files name it, so it must never change


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(reference.CHECKPOINT, tmp_path / "model")


@pytest.fixture
def hashed(monkeypatch, tmp_path):
    """The tensors that have been read whole, where every file counts as large."""
    tensors, read_chunks = [], tensor_contents.read_chunks
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tensor_contents, "_REMEMBERED_FROM_BYTES", 0)
    monkeypatch.setattr(tensor_contents, "_COARSEST_CLOCK_S", 0.05)
    monkeypatch.setattr(
        tensor_contents, "read_chunks", lambda each: tensors.append(each) or read_chunks(each)
    )
    return tensors


def test_one_bit_anywhere_in_the_weights_changes_the_fingerprint_and_a_copy_keeps_it(folder):
    dice, tensors = random.Random(0), Checkpoint(folder).tensors.values()
    largest = sorted(tensors, key=lambda tensor: len(tensor.offsets))[-10:]
    found = [Checkpoint(folder).fingerprint]
    for tensor in largest:
        for offset in dice.choice(tensor.offsets), tensor.offsets[-1]:
            with tensor.file.open("r+b") as file:
                (byte,) = os.pread(file.fileno(), 1, offset)
                os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
            found.append(Checkpoint(folder).fingerprint)
    assert (len(set(found)), found[0]) == (21, ORIGINAL)


def test_the_tokenizer_counts_but_not_how_windows_saves_it(folder):
    file = folder / "tokenizer.json"
    text = file.read_bytes()
    file.write_bytes(codecs.BOM_UTF8 + text.replace(b"\n", b"\r\n"))
    assert Checkpoint(folder).fingerprint == ORIGINAL
    file.write_bytes(text.replace(b'"add_prefix_space": false', b'"add_prefix_space": true'))
    assert Checkpoint(folder).fingerprint != ORIGINAL


def test_a_second_start_hashes_only_the_file_that_changed(folder, hashed):
    assert Checkpoint(folder).fingerprint == ORIGINAL
    assert len(hashed) == len(Checkpoint(folder).tensors)
    hashed.clear()
    assert (Checkpoint(folder).fingerprint, hashed) == (ORIGINAL, [])
    assert Checkpoint(negate_unsampled(folder, 1)).fingerprint != ORIGINAL
    assert {tensor.file.name for tensor in hashed} == {"ema.safetensors"}


def test_a_damaged_or_unwritable_cache_costs_only_time(folder, hashed, tmp_path, monkeypatch, caplog):
    assert Checkpoint(folder).fingerprint == ORIGINAL
    first, second = (tmp_path / "cache").rglob("*.json")
    first.write_bytes(first.read_bytes()[:100])
    second.write_bytes(b"\xff\x00")
    assert Checkpoint(folder).fingerprint == ORIGINAL
    monkeypatch.setenv("XDG_CACHE_HOME", str(first))
    assert Checkpoint(folder).fingerprint == ORIGINAL
    assert len(hashed) == 3 * len(Checkpoint(folder).tensors)
    assert "set XDG_CACHE_HOME" in caplog.text


def test_weights_that_change_while_they_load_fail_the_start_by_name(folder, monkeypatch):
    read, names = Checkpoint.read, []

    def read_while_a_trainer_writes(checkpoint, name, rows=None):
        names.append(name)
        if len(names) == 5:
            negate_unsampled(folder, 1)
        return read(checkpoint, name, rows)

    monkeypatch.setattr(Checkpoint, "read", read_while_a_trainer_writes)
    with pytest.raises(SetupError, match=r"ema\.safetensors changed while it was being read"):
        Pipeline(folder).close()
