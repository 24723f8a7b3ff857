"""A lack of memory in the VAE costs a retry, a preview or the request. It never changes a byte."""

import math
from dataclasses import replace

import pytest
import torch

from tests.support import reference, small
from tests.support.calls import Bytes
from tests.support.rig import join_transfers
from tests.support.workload import EDIT, PICTURE
from triton_omni import StageFailed
from triton_omni.bagel.loading.writer import write_random_checkpoint
from triton_omni.jobs.messages import Progress

# Large enough that a part of it could be computed alone.
SIZE = {"width": 160, "height": 32, "num_inference_steps": 2}
REQUESTS = {
    "encoder": {**EDIT, "images": [small.as_file(small.noise_image(1, (160, 32)))], **PICTURE},
    "decoder": {**PICTURE, **SIZE},
}
either_half = pytest.mark.parametrize("half", REQUESTS)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")
    write_random_checkpoint(
        folder, replace(small.CONFIG, latent_grid=10), reference.CHECKPOINT / "tokenizer.json"
    )
    return folder


@pytest.fixture
def rig(make_rig, checkpoint):
    return make_rig(checkpoint)


def run_short(rig, half, times=math.inf):
    """The first input to that half of the VAE finds no memory `times` times. A smaller one would fit."""
    refused = []

    def allocate(_, inputs):
        if len(refused) < times and inputs[0].shape == (refused or [inputs[0].shape])[0]:
            refused.append(inputs[0].shape)
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has more to say")

    return getattr(rig.dit._model.vae, half).register_forward_pre_hook(allocate)


@either_half
def test_a_vae_that_ran_out_of_memory_once_gives_the_same_bytes(rig, half):
    expected = rig.answer({**REQUESTS[half], "cache_salt": "with room"})
    run_short(rig, half, times=1)
    assert rig.answer(REQUESTS[half]) == expected


@either_half
def test_a_vae_without_memory_fails_by_name_and_leaves_nothing_in_the_cache(rig, half):
    expected = rig.answer({**REQUESTS[half], "cache_salt": "with room"})
    shortage = run_short(rig, half)
    with pytest.raises(
        StageFailed, match=r"dit: the VAE ran out of GPU memory \(.* 2 GiB\); ask for a smaller"
    ):
        rig.answer(REQUESTS[half])
    shortage.remove()
    assert rig.answer(REQUESTS[half]) == expected
    rig.assert_idle()


def test_resident_spans_make_room_for_the_vae(rig):
    expected = rig.answer(REQUESTS["encoder"])
    join_transfers()
    assert rig.dit._spans._resident

    def allocate(*_):
        if rig.dit._spans._resident:
            raise torch.OutOfMemoryError("CUDA out of memory")

    rig.dit._model.vae.decoder.register_forward_pre_hook(allocate)
    assert rig.answer(REQUESTS["encoder"]) == expected


def test_a_preview_without_memory_is_left_out(rig):
    inputs = {**PICTURE, **SIZE, "num_inference_steps": 4, "previews": 2}

    def draw():
        request = rig.start(inputs)
        final, events = Bytes.of(request.result()), request.events
        return final, [event.preview for event in events if isinstance(event, Progress) and event.preview]

    expected, (_, second) = draw()
    run_short(rig, "decoder", times=2)
    assert draw() == (expected, [second])


def test_the_allocators_observer_interrupts_the_vae_and_no_other_work(monkeypatch):
    """The test plays PyTorch's part. `tests/gpu/test_cuda.py` has the real allocator and cuDNN."""
    from triton_omni.dit import vae_memory

    observers = []
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: "native")
    monkeypatch.setattr(torch._C, "_cuda_attach_out_of_memory_observer", observers.append, raising=False)
    vae_memory.forbid_other_convolutions.__wrapped__()

    def convolve():
        (observer,) = observers
        observer(1, 10**9, 24 * 10**9, 0)
        return "another kernel's result"

    with pytest.raises(StageFailed, match="cuda:1 has no room for another 1000 MB"):
        vae_memory.within_memory(convolve, lambda: None)
    assert convolve()
