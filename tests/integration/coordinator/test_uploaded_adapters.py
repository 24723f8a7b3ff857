"""Adapters that are loaded, replaced and unloaded while the coordinator runs."""

import gc
import json
import shutil
from contextlib import closing

import psutil
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load, save

from tests.support.adapters import BOTH_EXPERTS, Trained
from tests.support.calls import Bytes
from tests.support.server import wait_until
from tests.support.workload import EDIT, ENDLESS_PICTURE, PICTURE
from triton_omni import InvalidArgument, Overloaded, Pipeline, SetupError, StageFailed
from triton_omni.api.adapters import CONFIG_FILE, WEIGHTS_FILE
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.coordinator import adapters as registry
from triton_omni.kv.opening import require_room_for_uploads
from triton_omni.pipeline.memory.memory_plan import as_asked
from triton_omni.rpc.cluster.handshake import identity, mismatch
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.settings import parse_settings

ROOM, ALPHA = 1_000_000, {"lora_alpha": 8}
NARROW_TYPES = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
ADAPTED = {**EDIT, "lora": "policy"}


@pytest.fixture(scope="module")
def folders(small_checkpoint, tmp_path_factory):
    return [Trained(small_checkpoint, seed=seed).save(tmp_path_factory.mktemp("lora")) for seed in range(3)]


@pytest.fixture(scope="module")
def tensors(folders):
    return load((folders[0] / WEIGHTS_FILE).read_bytes())


@pytest.fixture(scope="module")
def alone(small_checkpoint, folders):
    """The digest and the answer of each adapter, when the server starts with it."""
    lora = {f"v{index}": str(folder) for index, folder in enumerate(folders)}
    with Pipeline(small_checkpoint, dtype="float32", lora=lora, span_cache_bytes=0) as pipeline:
        return [outcome(pipeline.generate(**EDIT, lora=name, return_latent=True)) for name in lora]


@pytest.fixture(scope="module")
def started(small_checkpoint):
    with Pipeline(small_checkpoint, dtype="float32", max_adapter_bytes=ROOM) as pipeline:
        yield pipeline


@pytest.fixture
def pipeline(started):
    """Once its adapters are unloaded, its folder must hold none of their files."""
    yield started
    for name in started.list_adapters():
        started.unload_adapter(name)
    assert not [*started._folder.glob("adapter-*"), *started._folder.glob("upload-*")]


def outcome(result):
    return result.info["lora"]["digest"], Bytes.of(result)


def ask(pipeline, **changes):
    return outcome(pipeline.generate(**ADAPTED | changes, return_latent=True))


def test_each_version_gives_the_bytes_that_it_gives_from_the_start(pipeline, folders, alone):
    assert len({answer for _, answer in alone}) == 3
    for index in 0, 1, 2, 0:
        assert pipeline.load_adapter("policy", folders[index]) == alone[index][0]
        assert pipeline.list_adapters() == {"policy": alone[index][0]}
        assert [ask(pipeline), ask(pipeline)] == [alone[index]] * 2  # the second has cached spans
    pipeline.unload_adapter("policy")
    for call in lambda: ask(pipeline), lambda: pipeline.unload_adapter("policy"):
        with pytest.raises(InvalidArgument, match=r"is 'policy': this server has no adapters$"):
            call()


@pytest.mark.parametrize("dtype", NARROW_TYPES)
def test_other_dtypes_and_fused_projections_are_read_as_from_a_file(
    make_rig, small_checkpoint, tmp_path, dtype
):
    file = Trained(small_checkpoint, fused=True).save(tmp_path) / WEIGHTS_FILE
    file.write_bytes(save({key: each.to(dtype) for key, each in load(file.read_bytes()).items()}))
    settings = {"dtype": "bfloat16", "quantize": "int8"}
    rig = make_rig(max_adapter_bytes=ROOM, **settings)
    rig.upload(tmp_path)
    expected = make_rig(lora=f"policy={tmp_path}", **settings).start(ADAPTED).result()
    assert outcome(rig.start(ADAPTED).result()) == outcome(expected)


def test_bytes_a_file_and_a_folder_are_the_same_adapter(pipeline, folders, alone, tmp_path):
    file = folders[0] / WEIGHTS_FILE
    renamed = shutil.copy(file, tmp_path / "step-100.safetensors")
    forms = [
        (str(file), None),
        (renamed, {"lora_alpha": torch.tensor(8), "alpha_pattern": {r"layers\.\d+\..*_proj": 8}}),
        (bytearray(file.read_bytes()), LoraConfig(r=4, lora_alpha=8, target_modules=["a", "b"]).to_dict()),
        (save(load(file.read_bytes()), {"lora_alpha": "8"}), None),
    ]
    assert {pipeline.load_adapter("policy", *form) for form in forms} == {alone[0][0]}
    assert pipeline.load_adapter("policy", folders[0], {"lora_alpha": 4}) != alone[0][0]
    with pytest.raises(InvalidArgument, match="rank 5, but its tensors have 4"):  # the folder gives the alpha
        pipeline.load_adapter("policy", folders[0], {"r": 5})
    assert pipeline.load_adapter("policy", folders[0], {"r": 4}) == alone[0][0]
    (tmp_path / CONFIG_FILE).write_text(json.dumps(ALPHA))
    with pytest.raises(InvalidArgument, match="may be another adapter's"):
        pipeline.load_adapter("policy", renamed)
    (tmp_path / "non_lora_trainables.bin").touch()
    with pytest.raises(InvalidArgument, match=r"non_lora_trainables\.bin would not be sent"):
        pipeline.load_adapter("policy", renamed, ALPHA)


def test_a_bad_file_changes_nothing(pipeline, small_checkpoint, folders, tensors, alone, tmp_path):
    def changed(change):
        key = min(tensors)
        return save({**tensors, key: change(tensors[key]).contiguous()})

    good = save(tensors)
    bad = [
        (b"", ALPHA, "the adapter's file is empty"),
        (good[:-1], ALPHA, "cannot read the adapter"),
        (b"/etc/passwd", ALPHA, "cannot read the adapter"),
        (good + bytes(ROOM), ALPHA, f"the limit, max_adapter_bytes, is {ROOM}"),
        (good, None, "does not say how strong it is"),
        (good, {"lora_alpha": 1e200}, "its alpha gives"),
        (good, {**ALPHA, "use_dora": True}, "^invalid_argument: config: use_dora is True"),
        (good, {**ALPHA, "alpha_pattern": {"(.*)*x": 4}}, "no repeated group"),
        (save(tensors, {"lora_alpha": "8", "rank_pattern": json.dumps({"(" * 999: 4})}), None, "3 groups"),
        (folders[0] / CONFIG_FILE, None, "is neither a folder nor a .safetensors file"),
        (good, "adapter_config.json", "config must be a dict"),
        (changed(lambda a: a[:, 1:]), ALPHA, "is it for a model of another size"),
        (save({**tensors, "x\n" * 9999: torch.ones(1)}), ALPHA, r"the adapter: x\\nx"),
        (save({}), ALPHA, "is not a LoRA adapter"),
        (tensors, ALPHA, "the adapter is a dict"),
        (tmp_path / "missing.safetensors", None, "No such file"),
        (Trained(small_checkpoint, targets=BOTH_EXPERTS).save(tmp_path), None, "changes the text expert"),
    ]
    pipeline.load_adapter("policy", folders[1])
    for file, config, message in bad:
        with pytest.raises(InvalidArgument, match=message) as refusal:
            pipeline.load_adapter("policy", file, config)
        assert "/dev/shm" not in str(refusal.value)
        assert len(str(refusal.value)) < 2000
    for name in "", "../a", "a b", None:
        with pytest.raises(InvalidArgument, match="the adapter's name is"):
            pipeline.load_adapter(name, good, ALPHA)
    assert (pipeline.list_adapters(), ask(pipeline)) == ({"policy": alone[1][0]}, alone[1])


@pytest.mark.parametrize("dtype", [torch.float32, *NARROW_TYPES])
def test_a_number_that_is_not_finite_is_refused_and_the_largest_is_not(pipeline, tensors, dtype):
    def with_one(number):
        (last := tensors[max(tensors)].clone())[-1, -1] = number
        return save({**tensors, max(tensors): last.to(dtype)})

    for number in [torch.nan] if dtype == torch.float8_e4m3fn else [torch.nan, torch.inf, -torch.inf]:
        with pytest.raises(InvalidArgument, match="holds numbers that are not finite"):
            pipeline.load_adapter("policy", with_one(number), ALPHA)
    assert pipeline.load_adapter("policy", with_one(torch.finfo(dtype).min), ALPHA)


def test_a_swap_that_cannot_be_written_changes_nothing(pipeline, folders, alone, monkeypatch):
    def full(*_):
        raise OSError("no space")

    pipeline.load_adapter("policy", folders[0])
    with monkeypatch.context() as patch:
        patch.setattr(registry, "write_index", full)
        with pytest.raises(StageFailed, match="cannot keep the adapter"):
            pipeline.load_adapter("policy", folders[1])
    assert ask(pipeline) == alone[0]
    assert len([*pipeline._folder.glob("adapter-*")]) == 1


def test_uploads_are_off_by_default(small_pipeline, folders):
    with pytest.raises(InvalidArgument, match="max_adapter_bytes is not set"):
        small_pipeline.load_adapter("policy", folders[0])


def test_the_room_for_uploads_is_planned_and_agreed_on(small_checkpoint):
    off, on = (parse_settings({"model": str(small_checkpoint), "max_adapter_bytes": x}) for x in (0, "1MB"))
    checkpoint = open_checkpoint(on)
    without, with_room = (as_asked(each, checkpoint).stages[-1].weights for each in (off, on))
    assert with_room - without == ROOM
    with pytest.raises(SetupError, match="it would fit with a lower --max-adapter-bytes"):
        Pipeline(small_checkpoint, max_adapter_bytes="1000TB")
    with (
        closing(RunFolder()) as folder,
        pytest.raises(SetupError, match=r"max_adapter_bytes needs .* /dev/shm"),
    ):
        require_room_for_uploads(parse_settings({"max_adapter_bytes": folder.free_bytes() // 5}), folder)
    assert "max_adapter_bytes" in mismatch(*(identity("dit", checkpoint, each) for each in (off, on)))


def test_an_adapter_from_the_start_can_be_replaced_and_unloaded(small_checkpoint, folders, alone):
    with Pipeline(
        small_checkpoint, dtype="float32", lora=f"policy={folders[0]}", max_adapter_bytes=ROOM
    ) as both:
        for index in 1, 0:
            both.load_adapter("policy", folders[index])
            assert ask(both) == alone[index]
        both.unload_adapter("policy")
        assert both.list_adapters() == {}


def test_a_request_keeps_the_adapter_that_it_began_with(make_rig, folders, alone):
    rig = make_rig(max_adapter_bytes=ROOM)
    rig.upload(folders[0])
    gate = rig.gate(rig.coordinator, "_generate", count=2)  # before anything has read the adapter
    group = rig.start(ADAPTED, samples=2)
    gate.wait(2)
    rig.upload(folders[1])
    assert outcome(rig.start(ADAPTED).result()) == alone[1]
    rig.coordinator.adapters.change("policy", None)
    gate.open()
    group.ending()
    samples = sorted(group.samples(), key=lambda result: result.info["seed"])
    assert (outcome(samples[0]), outcome(samples[1])[0]) == (alone[0], alone[0][0])
    rig.assert_idle()


def test_no_cached_span_outlives_its_adapter(make_rig, folders):
    def cached():
        return rig.metrics.values["span_cache_bytes"]

    rig = make_rig(max_adapter_bytes=ROOM)
    rig.answer(EDIT)
    without = cached()
    for name in "policy", "copy":
        rig.upload(folders[0], name)
    assert rig.start(ADAPTED).result().info["cached_tokens"] == 0
    rig.upload(folders[1], "copy")
    assert rig.start(ADAPTED).result().info["cached_tokens"] > 0
    assert cached() > without
    rig.upload(folders[1])
    assert cached() == without
    assert rig.start(ADAPTED).result().info["cached_tokens"] == 0


def test_versions_in_use_count_against_the_limit(make_rig, folders):
    rig = make_rig(max_adapter_bytes=(folders[0] / WEIGHTS_FILE).stat().st_size * 3 // 2)
    rig.upload(folders[0])
    with pytest.raises(InvalidArgument, match="in all: the limit, max_adapter_bytes"):
        rig.upload(folders[1], "other")
    request = rig.start({**ENDLESS_PICTURE, "lora": "policy"})
    with pytest.raises(Overloaded, match="with the versions that requests still use"):
        rig.upload(folders[1])
    rig.coordinator.abort(request.id)
    request.ending()
    rig.upload(folders[1])


def test_a_refused_request_does_not_hold_its_adapter(make_rig, folders):
    rig = make_rig(max_adapter_bytes=ROOM, max_image_requests=1)
    rig.upload(folders[0])
    assert rig.start({**ADAPTED, "images": [b"no picture"]}).error_text().startswith("invalid_argument")
    rig.start(ENDLESS_PICTURE)
    assert rig.start(ADAPTED).error_text().startswith("overloaded")
    rig.coordinator.adapters.change("policy", None)
    assert rig.coordinator.adapters._versions == {}


def test_an_adapter_that_the_store_has_lost_is_put_there_again(make_rig, folders, alone):
    rig = make_rig(max_adapter_bytes=ROOM)
    rig.upload(folders[0])
    gate = rig.gate(rig.dit._adapters, "_fetch")
    request = rig.start({**ADAPTED, "cache_salt": "so that its texts are cached"})
    wait_until(lambda: rig.metrics.values["span_cache_bytes"])
    gate.wait()
    rig.store.release(rig.coordinator.adapters._versions[alone[0][0]].blob.key)
    gate.open()
    assert outcome(request.result()) == alone[0]
    rig.coordinator.adapters.change("policy", None)
    rig.coordinator._cache.close()  # which evicts all that is not pinned
    assert rig.metrics.values["span_cache_bytes"] == 0


def test_a_stage_keeps_what_the_room_allows(make_rig, folders, tensors, tmp_path):
    size = (folders[0] / WEIGHTS_FILE).stat().st_size
    for room, most in (2 * size, 2), (ROOM, 8):
        rig = make_rig(max_adapter_bytes=room)
        for number in range(1, 11):
            (tmp_path / WEIGHTS_FILE).write_bytes(save(tensors, {"lora_alpha": str(number)}))
            rig.upload(tmp_path, name := f"step-{number}")
            rig.answer({**PICTURE, "lora": name})
            rig.coordinator.adapters.change(name, None)
        wait_until(lambda rig=rig, most=most: len(rig.dit._adapters._alive) == most)


def test_a_thousand_swaps_leak_nothing(pipeline, tensors):
    def swap(numbers):
        for number in numbers:
            digest = pipeline.load_adapter("policy", file, {"lora_alpha": number})
            result = pipeline.generate(**quick, lora="policy")
            assert result.info["lora"]["digest"] == digest
        gc.collect()
        return process.memory_info().rss, process.num_fds(), len([*pipeline._folder.iterdir()])

    process, quick = psutil.Process(), {**PICTURE, "num_inference_steps": 2, "cfg_text_scale": 1}
    file = save({key: each.repeat((8, 1) if "lora_A" in key else (1, 8)) for key, each in tensors.items()})
    before, after = swap(range(1, 101)), swap(range(101, 1001))
    assert after[0] - before[0] < 900 * len(file) / 20
    assert after[1] <= before[1] + 2  # a thread that is ending may have a file open
    assert after[2] == before[2]
    assert len(pipeline._coordinator._stages.dit._adapters._alive) == 1
