"""The text expert as a Qwen3 folder: what it holds, how it appears, and when the cache is trusted."""

import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support import reference
from tests.support.server import run_command
from triton_omni import SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.components import EMBEDDINGS
from triton_omni.cli.export import export
from triton_omni.export import cache, graphs, text_model
from triton_omni.export.cache import cached_text_model

CHECKPOINT = Checkpoint(reference.CHECKPOINT)


@pytest.fixture
def cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/triton-omni/text-models"


def entries(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".lock")


def export_here(out, *flags):
    export(["--model", str(reference.CHECKPOINT), "--out", str(out), *flags], standalone_mode=False)


def assert_gives_the_chat_case(folder):
    model, loading = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert type(model).__name__ == "Qwen3ForCausalLM"
    assert not any(loading.values())
    tokenizer, case = AutoTokenizer.from_pretrained(folder), reference.CASES["chat"]
    prompt = f"<|im_start|>{case['request']['text_input']}<|im_end|><|im_start|>"
    ids = torch.tensor([tokenizer.encode(prompt, add_special_tokens=False)])
    answer = model.generate(ids, max_new_tokens=case["request"]["max_tokens"], do_sample=False)
    assert tokenizer.decode(answer[0, ids.shape[1] :]).removesuffix("<|im_end|>") == case["expected"]["text"]


def test_the_command_writes_a_model_that_transformers_runs(tmp_path):
    done = run_command("export", "--model", reference.CHECKPOINT, "--out", out := tmp_path / "new/out")
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == [str(out / name) for name in entries(out)]
    assert {"text_model", "vae_encoder.onnx", "vae_decoder.onnx", "vit.onnx"} <= set(entries(out))
    config = json.loads((out / "text_model/config.json").read_bytes())
    assert (config["rope_theta"], config["head_dim"], config["torch_dtype"]) == (1e6, 64, "bfloat16")
    assert_gives_the_chat_case(out / "text_model")


def test_no_shard_outgrows_its_size(tmp_path, monkeypatch):
    monkeypatch.setattr(text_model, "_SHARD_BYTES", 500_000)
    text_model.write_text_model(CHECKPOINT, tmp_path / "model", "float32")
    sizes = [
        sum(t.nbytes for t in load_file(shard).values()) for shard in tmp_path.glob("model/*.safetensors")
    ]
    assert len(sizes) > 5
    assert max(sizes) <= 500_000
    assert_gives_the_chat_case(tmp_path / "model")


def test_an_export_replaces_an_earlier_one_only_when_it_is_whole(tmp_path, monkeypatch):
    def dtype():
        return json.loads((tmp_path / "text_model/config.json").read_bytes())["torch_dtype"]

    def disk_full(*_):
        raise OSError(28, "No space left on device")

    (tmp_path / "notes.txt").write_text("mine")
    export_here(tmp_path)
    before = entries(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(SetupError, match="No space left"):
        patch.setattr(graphs, "write_graphs", disk_full)
        export_here(tmp_path, "--dtype", "float32")
    assert (entries(tmp_path), dtype()) == (before, "bfloat16")
    export_here(tmp_path, "--dtype", "float32")
    assert (entries(tmp_path), dtype()) == (before, "float32")
    assert "notes.txt" in before


def test_someone_elses_folder_is_not_replaced(tmp_path):
    (tmp_path / "text_model").mkdir()
    (tmp_path / "text_model/config.json").write_text("{}")
    with pytest.raises(SetupError, match="is not an earlier export"):
        export_here(tmp_path)
    with pytest.raises(SetupError, match="cannot export to"):
        export_here(tmp_path / "text_model/config.json")
    assert entries(tmp_path) == ["text_model"]


_KILLED = """
import os, pathlib, sys
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.export import cache, text_model
text_model.shutil.copyfile = lambda *_: os._exit(9)  # once the weights are written
cache.cached_text_model(Checkpoint(pathlib.Path(sys.argv[1])), "float32")
"""


def test_a_killed_export_leaves_nothing_that_looks_finished(cache_folder):
    killed = subprocess.run([sys.executable, "-c", _KILLED, reference.CHECKPOINT], timeout=200, check=False)
    assert killed.returncode == 9
    assert [name.rpartition("-")[0] for name in entries(cache_folder)] == [".unfinished-export"]
    assert list(cache_folder.rglob("*.safetensors"))
    assert not list(cache_folder.rglob("config.json"))
    assert [cached_text_model(CHECKPOINT, "float32").name] == entries(cache_folder)


def test_the_cache_exports_once_and_again_only_for_a_reason(cache_folder, monkeypatch):
    exports = []

    def counted(*arguments):
        exports.append(arguments)
        text_model.write_text_model(*arguments)

    monkeypatch.setattr(cache, "write_text_model", counted)
    with ThreadPoolExecutor(3) as threads:
        (entry,) = set(threads.map(lambda _: cached_text_model(CHECKPOINT, "float32"), range(3)))
    assert (entry.parent, len(exports)) == (cache_folder, 1)
    next(entry.glob("*.safetensors")).unlink()
    assert (cached_text_model(CHECKPOINT, "float32"), len(exports)) == (entry, 2)
    monkeypatch.setattr(text_model, "FORMAT_VERSION", text_model.FORMAT_VERSION + 1)
    assert (cached_text_model(CHECKPOINT, "float32"), len(exports)) == (entry, 3)
    assert cached_text_model(CHECKPOINT, "bfloat16") != entry


def test_an_edit_of_one_row_is_exported_again(cache_folder, tmp_path):
    folder = shutil.copytree(reference.CHECKPOINT, tmp_path / "model")
    cached_text_model(Checkpoint(folder), "bfloat16")
    file, row = folder / "ema.safetensors", 10
    status = file.stat()
    with file.open("r+b") as weights:
        weights.seek(CHECKPOINT.tensors[EMBEDDINGS].offsets.start + row * 512)
        weights.write(bytes(512))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))

    (shard,) = cached_text_model(Checkpoint(folder), "bfloat16").glob("*.safetensors")
    assert not load_file(shard)["model.embed_tokens.weight"][row].any()
    assert len(entries(cache_folder)) == 1


def test_a_missing_tensor_is_named(cache_folder, tmp_path):
    folder = shutil.copytree(reference.CHECKPOINT, tmp_path / "model")
    weights = load_file(reference.CHECKPOINT / "ema.safetensors")
    del weights["language_model.lm_head.weight"]
    save_file(weights, folder / "ema.safetensors")
    with pytest.raises(SetupError, match=r"language_model\.lm_head\.weight is missing"):
        cached_text_model(Checkpoint(folder), "bfloat16")
    assert entries(cache_folder) == []
