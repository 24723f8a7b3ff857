"""Offloading and sharing change no byte."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

from tests.support import reference, small, workload
from tests.support.calls import Bytes
from triton_omni import Pipeline, SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.linear import Linear
from triton_omni.bagel.loading import loader
from triton_omni.bagel.loading.writer import write_random_checkpoint
from triton_omni.bagel.model import offload

REQUESTS = (workload.PICTURE, workload.THINKING_EDIT, {**workload.CHAT, "images": [workload.RED]})


@pytest.fixture(scope="module")
def deep_checkpoint(tmp_path_factory):
    """Each slot serves several layers, and the last layer has the first one's."""
    config = replace(small.CONFIG, transformer=replace(small.CONFIG.transformer, layers=5))
    write_random_checkpoint(
        folder := tmp_path_factory.mktemp("deep"), config, reference.CHECKPOINT / "tokenizer.json"
    )
    return folder


def answers(checkpoint, **settings):
    with Pipeline(checkpoint, device="cpu", **settings) as pipeline:
        return [Bytes.of(pipeline.generate(**inputs, return_latent=True)) for inputs in REQUESTS]


@pytest.mark.parametrize("precision", [{"dtype": "float32"}, {}, {"quantize": "int8"}], ids=str)
def test_the_same_bytes_with_both_measures_as_with_neither(deep_checkpoint, precision):
    neither = answers(deep_checkpoint, share_weights=False, **precision)
    assert answers(deep_checkpoint, share_weights=True, offload=True, **precision) == neither


def test_the_weights_do_come_through_the_slots(deep_checkpoint, monkeypatch):
    whole = answers(deep_checkpoint, dtype="float32")
    monkeypatch.setattr(offload, "_copy", lambda copies: None)
    picture, edit, answer = answers(deep_checkpoint, dtype="float32", offload=True)
    assert (picture == whole[0], edit == whole[1], answer == whole[2]) == (False, False, True)


def test_the_slots_hold_no_memory_while_the_vae_runs(deep_checkpoint, monkeypatch):
    monkeypatch.setattr(loader, "tune", lambda *_: None)  # as on a GPU, whose weights are not packed
    with Pipeline(deep_checkpoint, device="cpu", dtype="float32", offload=True) as pipeline:
        model, held = pipeline._coordinator._stages.dit._model, []
        weights = [each.weight for each in model.image_expert.modules() if isinstance(each, Linear)]
        for half in model.vae.encoder, model.vae.decoder:
            half.register_forward_hook(
                lambda *_: held.append(sum(w.untyped_storage().size() for w in weights))
            )
        offloaded = Bytes.of(pipeline.generate(**workload.EDIT, previews=1))
    assert held == [0, 0, 0]
    with Pipeline(deep_checkpoint, device="cpu", dtype="float32") as pipeline:
        assert Bytes.of(pipeline.generate(**workload.EDIT)) == offloaded


@torch.no_grad()
def test_an_offloaded_vit_has_weights_only_during_a_call_however_that_ends(small_checkpoint):
    vit = loader.load_part(Checkpoint(small_checkpoint), "vit", torch.float32)
    expected = vit(pixels := torch.rand(1, 3, 28, 42))
    offload.offload_between_calls(vit)
    assert torch.equal(vit(pixels), expected)
    with pytest.raises(RuntimeError):
        vit(pixels[:, :2])
    assert sum(weight.numel() for weight in vit.parameters()) == 0
    assert torch.equal(vit(pixels), expected)


class LateStream:
    """A stand-in for CUDA's: a copy happens only once the computing stream has waited for it."""

    device = None

    def __init__(self):
        self.queued, self.done = [], 0

    def record_event(self):
        return len(self.queued)

    def wait_event(self, event):
        for copies in self.queued[self.done : event]:
            for target, source in copies:
                target.copy_(source)
        self.done = max(self.done, event)

    def wait_stream(self, other):
        pass


def test_a_layer_waits_for_its_own_copy_and_not_for_the_next(deep_checkpoint, monkeypatch):
    whole, stream, under_way = answers(deep_checkpoint, dtype="float32"), LateStream(), []
    monkeypatch.setattr(offload, "_copy_stream", lambda device: stream)
    monkeypatch.setattr(offload, "_copy", stream.queued.append)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
    layer = offload.OffloadedExpert.layer

    def watched(expert, index):
        with mock.patch.multiple(torch.cuda, current_stream=lambda _: stream, stream=contextlib.nullcontext):
            result = layer(expert, index)
        under_way.append((index, len(stream.queued) - stream.done))
        return result

    monkeypatch.setattr(offload.OffloadedExpert, "layer", watched)
    assert answers(deep_checkpoint, dtype="float32", offload=True) == whole
    assert set(under_way) == {(0, 1), (1, 1), (2, 1), (3, 1), (4, 0)}


def test_a_slot_that_is_freed_under_a_copy_is_known_to_the_allocator_as_the_copy_streams(monkeypatch):
    """With BAGEL's even number of layers, the next pass's first is on its way when the VAE begins."""
    stream, recorded = LateStream(), set()
    monkeypatch.setattr(offload, "_copy", stream.queued.append)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    monkeypatch.setattr(torch.cuda, "stream", contextlib.nullcontext)
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda own, by: recorded.add((own.data_ptr(), by)))
    slot = offload._Slot(stream)
    copies = [(target := slot.tensor_like("up", torch.zeros(4, 4)), torch.ones(4, 4))]
    for _ in range(2):
        slot.fill(copies)
        assert recorded == {(target.data_ptr(), stream)}
        slot.free()
        recorded.clear()
    assert len(stream.queued) == 2  # the slot does not believe that it still holds the layer


@pytest.mark.parametrize("share_weights", [None, False])
def test_a_pipeline_shares_unless_it_is_told_not_to(small_checkpoint, share_weights):
    with Pipeline(small_checkpoint, share_weights=share_weights, self_check=False) as pipeline:
        ar, dit = pipeline._coordinator._stages.ar, pipeline._coordinator._stages.dit
        assert (dit._model.text_expert is ar._runner._model.text_expert) == (share_weights is None)
        assert (dit._spans is ar._spans) == (share_weights is None)


def test_a_pipeline_that_cannot_fit_reads_no_weight(small_checkpoint):
    with (
        mock.patch("triton_omni.pipeline.stage_factory.load") as load,
        pytest.raises(SetupError, match=r"cpu has 1\.0 MB"),
    ):
        Pipeline(small_checkpoint, device="cpu", device_memory="1MB")
    load.assert_not_called()
