"""What only a GPU can show. These run wherever there is one."""

import contextlib
import logging
import threading

import numpy as np
import pytest
import torch

from tests.support import reference, small, stepping
from tests.support.server import Server
from triton_omni import Pipeline, SetupError
from triton_omni.ar.pytorch.graphs import CudaCapture, Graphs
from triton_omni.ar.pytorch.runner import GraphRunner, Runner
from triton_omni.bagel.vae import Vae
from triton_omni.dit.denoiser import Denoiser
from triton_omni.kv.copies import Download, Mark, side_stream, upload_aside

GPU = torch.device("cuda", 0)
BUSY_CYCLES = 2_000_000_000  # about a second

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@contextlib.contextmanager
def forbidding_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
@pytest.mark.parametrize(
    ("dtype", "ar_device"), [("float32", "cuda"), ("bfloat16", "cuda"), ("float32", "cpu")]
)
def test_the_reference_cases_on_a_gpu(dtype, ar_device):
    flags = ("--dtype", dtype, "--device", "cuda", "--ar-device", ar_device)
    with Server("--model", reference.CHECKPOINT, *flags) as server:
        for name in reference.CASES:
            reference.assert_matches(name, server.client.generate(**reference.request(name)), dtype)


@needs_gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04)])
def test_graphs_and_fused_attention_match_the_plain_runner(small_checkpoint, dtype, tolerance, caplog):
    series = stepping.steps(pending=False)
    model, pool = stepping.model_and_pool(small_checkpoint, "cpu")
    expected = stepping.outcome(Runner(model, pool), model, pool, series)
    model, pool = stepping.model_and_pool(small_checkpoint, GPU, dtype)
    with caplog.at_level(logging.WARNING):
        found = stepping.outcome(GraphRunner(model, pool, CudaCapture(GPU)), model, pool, series)
    assert "without CUDA graphs" not in caplog.text
    stepping.assert_same_numbers(found, expected, tolerance)


@needs_gpu
def test_no_ar_step_synchronises(small_checkpoint):
    runner = GraphRunner(*stepping.model_and_pool(small_checkpoint, GPU, torch.bfloat16), CudaCapture(GPU))
    first = [runner.run(step).wait().tolist() for step in stepping.steps()]  # captures the graphs
    with forbidding_synchronisation():
        again = [runner.run(step) for step in stepping.steps()]
    assert [tokens.wait().tolist() for tokens in again] == first


@needs_gpu
def test_no_denoising_step_synchronises(small_checkpoint, monkeypatch):
    monkeypatch.setattr(Denoiser, "advance", forbidding_synchronisation()(Denoiser.advance))
    with Pipeline(small_checkpoint, device="cuda") as pipeline:
        result = pipeline.generate("a cat", small.noise_image(), step_cache=0.5, return_latent=True)
    assert np.isfinite(result.latent).all()
    assert 0 < result.info["timings_ms"]["denoise"] < result.info["timings_ms"]["total"]


@needs_gpu
def test_a_capture_survives_a_copy_on_another_thread(caplog):
    kv, copies = torch.randn(2, 2, 2, 4099, 32), []

    def double(x):
        copier = threading.Thread(target=lambda: copies.append(upload_aside(kv, GPU)))
        copier.start()
        copier.join()
        return 2 * x

    graphs = Graphs(double, CudaCapture(GPU))
    with caplog.at_level(logging.WARNING):
        assert [graphs(torch.full((1,), n, device=GPU)).item() for n in (1, 2, 3)] == [2, 4, 6]
    assert "without CUDA graphs" not in caplog.text
    assert [torch.equal(copy.cpu(), kv) for copy in copies] == [True, True], "the trial and the capture"


@needs_gpu
def test_what_cannot_be_captured_runs_eagerly(caplog):
    graphs = Graphs(lambda x: x * x.item(), CudaCapture(GPU))
    with caplog.at_level(logging.WARNING):
        assert [graphs(torch.full((1,), n, device=GPU)).item() for n in (2, 3)] == [4, 9]
    assert caplog.text.count("without CUDA graphs") == 1
    assert torch.cuda.current_stream(GPU) == torch.cuda.default_stream(GPU)


@needs_gpu
def test_copies_aside_overtake_the_steps_and_a_download_behind_them_does_not():
    kv = torch.randn(2, 2, 2, 64, 32)

    def there_and_back():
        copy = upload_aside(kv, GPU)
        with side_stream(GPU):
            return Download(copy).wait().clone()

    there_and_back()  # a first allocation may wait for the whole device
    written = torch.zeros(1, device=GPU).add_(0)
    start = Mark(GPU)
    torch.cuda._sleep(BUSY_CYCLES)
    written.add_(1)
    assert torch.equal(there_and_back(), kv)
    assert not torch.cuda.current_stream(GPU).query()
    assert Download(written).wait().item() == 1
    assert Mark(GPU).seconds_since(start) > 0.1


@needs_gpu
@torch.no_grad()
def test_the_vae_is_tiled_when_memory_is_short(caplog):
    vae, latent = Vae(small.CONFIG.vae).to(GPU), torch.randn(1, 16, 256, 256, device=GPU)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved(GPU) + (600 << 20)  # one of its whole activations takes 512 MiB
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info(GPU)[1], GPU)
    try:
        with caplog.at_level(logging.WARNING):
            pixels = vae.decode(latent)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, GPU)
    assert "trying tiles" in caplog.text
    assert pixels.shape == (1, 3, 2048, 2048)
    assert pixels.isfinite().all()


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(SetupError, match="device cuda:99 is not available"):
        Pipeline(reference.CHECKPOINT, device="cuda:99")
