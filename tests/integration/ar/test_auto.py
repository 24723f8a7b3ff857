"""`--ar-engine auto`."""

import sys

import pytest

from tests.support import reference
from tests.support.engine_rig import PLACEMENT, stand_in_only, with_habits
from triton_omni import Pipeline, SetupError
from triton_omni.cli.options import read_settings, servers_defaults
from triton_omni.pipeline.engine_choice import choose_engine
from triton_omni.pipeline.memory.devices import Devices
from triton_omni.pipeline.memory.memory_plan import MemoryPlan
from triton_omni.serving.launcher.repository import resolve
from triton_omni.settings import parse_settings
from triton_omni.settings.planned import PlannedSettings
from triton_omni.tools.bench.models import BAGEL_7B

CLUSTER = {"mooncake_master": "127.0.0.1:1"}


def chosen(size="80GB", **values):
    settings = PlannedSettings.parse({"ar_engine": "auto", "device_memory": size, **values})
    return choose_engine(MemoryPlan(BAGEL_7B, settings, Devices.of_size(settings))).settings.ar_engine


def engine_that_answers():
    with Pipeline(reference.CHECKPOINT, ar_engine="auto", kv_cache_tokens=1024, **PLACEMENT) as pipeline:
        return pipeline.generate("hello", modality="text", max_tokens=2).info["fingerprint"]["engine"]


def test_a_library_that_works_is_taken_without_a_warning(library, caplog):
    assert chosen() == chosen(dit_url="127.0.0.1:2", **CLUSTER) == engine_that_answers() == "trtllm"
    assert chosen(stages="dit", **CLUSTER) == "pytorch"
    assert "takes pytorch" not in caplog.text


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"size": "24GB"}, "the model does not fit in memory with TensorRT-LLM"),
        *(
            ({"size": size}, "no room for the image expert on the GPU")
            for size in ("39.38GiB", "44.39GiB", "47.54GiB")
        ),
        ({"size": "51GiB", "offload": "false"}, "tokens"),
        ({"quantize": "int8"}, "not quantised; leave it unset"),
        ({"ar_device": "cuda:1"}, "with CUDA_VISIBLE_DEVICES"),
        ({"stages": "ar", **CLUSTER}, "give both --ar-engine trtllm"),
        ({"ar_url": "127.0.0.1:2", **CLUSTER}, "give both --ar-engine trtllm"),
    ],
)
def test_what_is_known_beforehand_gives_pytorch_and_the_reason(library, caplog, values, reason):
    assert chosen(**values) == "pytorch"
    assert caplog.messages[-1].endswith(reason)


def test_so_does_a_missing_library(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "tensorrt_llm", None)
    assert chosen() == "pytorch"
    assert caplog.messages == ["ar_engine auto takes pytorch, as TensorRT-LLM is not installed"]


@stand_in_only
@pytest.mark.parametrize(
    ("habits", "reason"),
    [({"token_major": True}, "failed its self-check"), ({"memory_blocks": 10}, "memory for only 256 tokens")],
)
def test_a_start_that_fails_is_repeated_with_pytorch(library, caplog, habits, reason):
    with with_habits(**habits):
        assert engine_that_answers() == "pytorch"
    assert any("takes pytorch" in line and reason in line for line in caplog.messages)


def test_a_repository_cannot_fall_back():
    with pytest.raises(SetupError, match="auto needs serve"):
        resolve(parse_settings({"ar_engine": "auto"}), runs_here=False)


def test_an_images_default_gives_way_to_the_file_and_the_flag(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_OMNI_AR_ENGINE", "auto")
    (file := tmp_path / "config.yaml").write_text("ar-engine: trtllm")
    given = [(None, None), (file, None), (file, "pytorch")]
    found = [read_settings(config, {"ar_engine": flag}, **servers_defaults()) for config, flag in given]
    assert [settings.ar_engine for settings in found] == ["auto", "trtllm", "pytorch"]
