"""What is refused at start-up, and the self-check."""

import dataclasses
import sys

import pytest
from safetensors.torch import load_file, save_file

from tests.support import reference
from tests.support.engine_rig import PLACEMENT, Bench, stand_in_only, with_habits
from triton_omni import Pipeline, SetupError
from triton_omni.ar.pytorch import sequence
from triton_omni.ar.trtllm import kv_pool
from triton_omni.ar.trtllm.kv_pool import shift_keys
from triton_omni.ar.trtllm.limits import refuse_unsupported
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.export.cache import cached_text_model
from triton_omni.jobs.messages import SamplingParams
from triton_omni.jobs.ticket import slot_count
from triton_omni.pipeline.self_check.check import SelfCheck
from triton_omni.settings import parse_settings

CHECKPOINT = Checkpoint(reference.CHECKPOINT)


def refusal(engine="trtllm", **settings):
    settings = {**PLACEMENT, "kv_cache_tokens": 1024, **settings}
    with pytest.raises(SetupError) as caught:
        Pipeline(reference.CHECKPOINT, ar_engine=engine, **settings).close()
    assert "\n" not in str(caught.value)
    assert "--ar-engine pytorch" in str(caught.value)
    return str(caught.value)


def test_without_the_library_nothing_is_exported(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert "needs TensorRT-LLM 1.2, which cannot be imported" in refusal()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("version", ["1.3.0", "1.1.0rc5", "1.20.0"])
def test_another_version_of_the_library_is_refused_by_name(library, monkeypatch, version):
    monkeypatch.setattr("tensorrt_llm.__version__", version)
    assert f"version {version} is installed" in refusal()


@pytest.mark.parametrize(
    ("settings", "head_size", "device", "text"),
    [
        ({"dtype": "float32"}, 128, "cuda:0", "dtype is float32"),
        ({}, 32, "cuda:0", "head size is 32"),
        ({}, 128, "cuda:1", "device is cuda:1"),
        ({"max_batch_tokens": 512}, 128, "cuda:0", "max_batch_tokens is 512"),
    ],
)
def test_what_the_library_cannot_honour_is_named(settings, head_size, device, text):
    config = dataclasses.replace(CHECKPOINT.config.transformer, head_size=128)
    refuse_unsupported(parse_settings({}), config, "cuda:0")
    with pytest.raises(SetupError, match=text):
        config = dataclasses.replace(config, head_size=head_size)
        refuse_unsupported(parse_settings(settings), config, device)


@stand_in_only
@pytest.mark.parametrize(
    ("habits", "text"),
    [
        (
            {"only_bfloat16": True},
            "(dtype float32, head size 64): RuntimeError: qkv must be of type bfloat16;",
        ),
        ({"memory_blocks": 10}, "memory for only 256 tokens of KV, so kv_cache_tokens must be lower"),
    ],
)
def test_the_librarys_own_refusal_is_one_line(library, habits, text):
    with with_habits(**habits):
        assert text in refusal()


@stand_in_only
def test_the_pool_may_take_nearly_all_that_is_free(library, tmp_path):
    with Bench(tmp_path, "trtllm", {"memory_blocks": 132}, kv_cache_tokens=4096) as bench:
        assert bench.executor.pool.size == 130


@stand_in_only
@pytest.mark.parametrize(("graphs", "replays"), [(True, 4), (False, 0)])
def test_decoding_replays_graphs_unless_they_are_off(library, tmp_path, graphs, replays):
    with Bench(tmp_path, "trtllm", cuda_graphs=graphs) as bench:
        assert bench.finish((1, 2), SamplingParams(5), publish=True).ending().ticket.tokens == 6
        assert bench.executor.replays == replays


@stand_in_only
@pytest.mark.parametrize(("requests", "largest"), [(64, 64), (1000, 128)])
def test_every_batch_size_has_a_graph_up_to_a_limit(library, tmp_path, requests, largest):
    with Bench(tmp_path, "trtllm", max_requests=requests, kv_cache_tokens=8192) as bench:
        assert bench.executor.graph_sizes == list(range(1, largest + 1))


@pytest.mark.parametrize("engine", ["pytorch", "trtllm"])
@pytest.mark.parametrize(("engine_first", "pool"), [(True, 4096), (False, 1)])
def test_the_later_half_judges_and_nothing_is_left(library, tmp_path, caplog, engine, engine_first, pool):
    caplog.set_level("INFO", "triton_omni.pipeline.self_check")
    (tmp_path / "store").mkdir()
    with Bench(tmp_path / "store", engine, kv_cache_tokens=pool) as bench:
        bench.factory.dit().close()
        halves = [
            lambda: SelfCheck(bench.factory, tmp_path).check_ar(bench.engine),
            lambda: SelfCheck(bench.factory, tmp_path).check_dit(),
        ]
        for passes, half in enumerate(halves if engine_first else halves[::-1]):
            half()
            assert caplog.text.count("passed its self-check") == passes
        bench.assert_idle()
        assert not any(bench.metrics.values.values())
        assert list(bench.folder.iterdir()) == []
        bench.finish((1,), publish=True)
        assert bench.metrics.values["kv_transfers_total:save"] == 1


@pytest.mark.parametrize(
    ("wrong", "text"),
    [
        (lambda shift: 0, "layer 0's keys after a loaded prefix"),
        (lambda shift: -shift, "layer 0's keys after a loaded prefix"),
        (lambda shift: shift + 1 if shift > 0 else shift, "after a loaded prefix"),
    ],
    ids=["none", "backwards", "loaded one too far"],
)
def test_a_wrong_shift_is_caught_even_in_bfloat16(library, monkeypatch, wrong, text):
    monkeypatch.setattr(kv_pool, "shift_keys", lambda keys, by, config: shift_keys(keys, wrong(by), config))
    assert text in refusal(dtype="bfloat16")


@stand_in_only
@pytest.mark.parametrize(
    ("habits", "text"),
    [
        ({"token_major": True}, "layer 0's keys of a plain prefill differ"),
        ({"decodes_at_offset": 1}, "layer 0's keys of decoded tokens differ"),
        ({"asks_for_prefix": False}, "ran the job without its prefix"),
        ({"runs_logits_processors": False}, "without the request's temperature and seed"),
        ({"returns_end_id": False}, "stopped after 0 of 4 tokens"),
        ({"heeds_salt": False}, "tokens of another request"),
        ({"reports_decoded_blocks": False}, "short KV"),
    ],
)
def test_a_library_that_is_not_as_we_read_it_is_caught(library, habits, text):
    with with_habits(**habits):
        message = refusal(dtype="bfloat16")
    assert message.startswith("the trtllm AR engine failed its self-check: ")
    assert text in message


def test_a_wrong_output_layer_is_caught(library, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (shard,) = cached_text_model(CHECKPOINT, PLACEMENT["dtype"]).glob("*.safetensors")
    weights = {name: value.clone() for name, value in load_file(shard).items()}
    save_file({**weights, "lm_head.weight": -weights["lm_head.weight"]}, shard, {"format": "pt"})
    assert "its greedy token" in refusal()


def test_the_pytorch_engine_is_checked_too(monkeypatch):
    monkeypatch.setattr(sequence, "next_position", slot_count)
    assert "pytorch AR engine failed its self-check: layer 0's keys after a loaded" in refusal("pytorch")


def test_the_check_can_be_skipped(monkeypatch):
    monkeypatch.setattr(sequence, "next_position", slot_count)
    with Pipeline(reference.CHECKPOINT, self_check=False) as pipeline:
        assert pipeline.generate("hi", modality="text", max_tokens=1).text
