"""What only a GPU can show. These run wherever there is one."""

import contextlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.gpu.support import needs_gpu
from tests.support import reference, small, stepping, workload
from tests.support.calls import Bytes
from tests.support.server import Server
from triton_omni import Pipeline, SetupError
from triton_omni.ar.pytorch.padded_runner import BATCH_ROWS, PaddedRunner, choose_rows
from triton_omni.ar.pytorch.runner import Runner
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.layers.fused import FUSED
from triton_omni.bagel.layers.kernels import PLAIN
from triton_omni.bagel.loading.writer import write_random_checkpoint
from triton_omni.bagel.model import offload
from triton_omni.bagel.model.vae import Vae
from triton_omni.device.copies import DeviceEvent, Download, side_stream, upload_aside
from triton_omni.device.graphs import CudaCapture
from triton_omni.device.streams import StageStream
from triton_omni.dit.denoiser import Denoiser
from triton_omni.dit.pass_graphs import PassGraphs
from triton_omni.dit.vae_memory import VaeOutOfMemory, forbid_other_convolutions, within_memory
from triton_omni.kv.device_tier import DeviceTier
from triton_omni.kv.store import SharedMemoryStore
from triton_omni.runtime.metrics import Metrics
from triton_omni.serving.launcher.installation import find_tritonserver
from triton_omni.settings import Settings

GPU = torch.device("cuda", 0)
BUSY_CYCLES = 2_000_000_000  # about a second

both_kernels = pytest.mark.parametrize("kernels", [FUSED, PLAIN], ids=str)


def as_the_runner(work):
    """On a thread and a stream like the AR stage's."""
    with ThreadPoolExecutor(1, initializer=StageStream(GPU, urgent=True).adopt) as thread:
        return thread.submit(work).result()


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
def test_the_reference_cases_through_triton(dtype, ar_device, tmp_path):
    try:
        find_tritonserver(tmp_path)
    except SetupError:
        pytest.skip("there is no Triton server")
    flags = ("--dtype", dtype, "--device", "cuda", "--ar-device", ar_device)
    with Server("--model", reference.CHECKPOINT, *flags) as server:
        for name in reference.CASES:
            reference.assert_matches(name, server.client.generate(**reference.request(name)), dtype)


@needs_gpu
@both_kernels
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.04)])
def test_graphs_match_the_plain_runner(small_checkpoint, dtype, tolerance, kernels):
    series = stepping.steps(pending=False)
    model, pool = stepping.model_and_pool(small_checkpoint, "cpu")
    expected = stepping.outcome(Runner(model, pool), model, pool, series)
    model, pool = stepping.model_and_pool(small_checkpoint, GPU, dtype, kernels)
    found = as_the_runner(
        lambda: stepping.outcome(PaddedRunner(model, pool, CudaCapture()), model, pool, series)
    )
    stepping.assert_same_numbers(found, expected, tolerance)


@needs_gpu
@both_kernels
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_jobs_kv_and_tokens_are_the_same_alone_and_in_company(small_checkpoint, dtype, kernels):
    def run(series):
        model, pool = stepping.model_and_pool(small_checkpoint, GPU, dtype, kernels)
        assert choose_rows(model) == BATCH_ROWS
        return stepping.by_job(PaddedRunner(model, pool, CudaCapture()), pool, series)

    series = stepping.steps()
    assert as_the_runner(lambda: run(series)) == as_the_runner(lambda: run(stepping.one_by_one(series)))


@needs_gpu
@both_kernels
def test_no_ar_step_synchronises(small_checkpoint, kernels):
    model, pool = stepping.model_and_pool(small_checkpoint, GPU, torch.bfloat16, kernels)

    def twice():
        runner = PaddedRunner(model, pool, CudaCapture())
        first = [runner.run(step).wait().tolist() for step in stepping.steps()]
        with forbidding_synchronisation():
            again = [runner.run(step) for step in stepping.steps()]
        assert [tokens.wait().tolist() for tokens in again] == first

    as_the_runner(twice)


@needs_gpu
@pytest.mark.parametrize("graphs", [False, True], ids=["launched", "replayed"])
def test_no_denoising_step_synchronises(small_checkpoint, monkeypatch, graphs):
    if graphs and torch.__version__.startswith("2.13."):
        pytest.skip("this torch waits for the default stream as it begins a capture")
    monkeypatch.setattr(Denoiser, "advance", forbidding_synchronisation()(Denoiser.advance))
    with Pipeline(small_checkpoint, device="cuda", cuda_graphs=graphs) as pipeline:
        result = pipeline.generate("a cat", small.noise_image(), step_cache=0.5, return_latent=True)
    assert np.isfinite(result.latent).all()
    assert 0 < result.info["timings_ms"]["denoise"] < result.info["timings_ms"]["total"]


@needs_gpu
@pytest.mark.parametrize(
    "settings", [{}, {"kernels": "plain"}, {"quantize": "int8"}, {"dtype": "float32"}], ids=str
)
def test_replayed_pictures_in_a_crowd_have_the_bytes_of_launched_ones_alone(settings, tmp_path, caplog):
    sizes = replace(small.CONFIG.transformer, layers=3, mlp_width=256)
    write_random_checkpoint(
        tmp_path, replace(small.CONFIG, transformer=sizes), reference.CHECKPOINT / "tokenizer.json"
    )
    pictures = [{**each, "num_inference_steps": 8} for each in (workload.PICTURE, workload.THINKING_EDIT)]
    requests = [*pictures, workload.CHAT, {**workload.CHAT, "temperature": 1, "seed": 1}]
    settings = {"device": "cuda", "span_cache_bytes": 0, **settings}

    def answer(inputs):
        return Bytes.of(pipeline.generate(**inputs, return_latent=True))

    with Pipeline(tmp_path, cuda_graphs=False, **settings) as pipeline:
        expected = list(map(answer, requests))
    with Pipeline(tmp_path, **settings) as pipeline, ThreadPoolExecutor(16) as clients:
        assert list(clients.map(answer, 8 * requests)) == 8 * expected
        assert isinstance(pipeline._coordinator._stages.dit._make_pass.__self__, PassGraphs)
    assert "without CUDA graphs" not in caplog.text


@needs_gpu
def test_a_span_on_the_device_gets_its_ticket_once_it_is_written(small_checkpoint, tmp_path):
    store, kv = SharedMemoryStore(tmp_path), torch.zeros(small.CONFIG.transformer.kv_shape(8), device=GPU)
    how = Checkpoint(small_checkpoint), Settings(dtype="float32"), Metrics(), GPU
    tier = DeviceTier(store, *how, 1000, write_back=True)
    kv.add_(0)  # a kernel's first launch may wait for the whole device
    torch.cuda._sleep(BUSY_CYCLES)
    ticket = tier.publish(store.open_key(), (), kv.add_(1), 8)
    assert torch.cuda.current_stream(GPU).query()
    assert as_the_runner(lambda: tier.load((ticket,), GPU)[0].min().item()) == 1


@needs_gpu
def test_a_capture_survives_a_copy_on_another_thread():
    kv, copies, x = torch.randn(2, 2, 2, 4099, 32), [], torch.zeros(1, device=GPU)

    def double():
        copier = threading.Thread(target=lambda: copies.append(upload_aside(kv, GPU)))
        copier.start()
        copier.join()
        return 2 * x

    def replays():
        double()
        replay = CudaCapture()(double)
        return [(x.fill_(n), replay().item())[1] for n in (1, 2, 3)]

    assert as_the_runner(replays) == [2, 4, 6]
    assert [torch.equal(copy.cpu(), kv) for copy in copies] == [True, True], "the trial and the capture"


UNCAPTURABLE = """
import sys
from triton_omni import Pipeline
from triton_omni.ar.pytorch import padded_runner as runner

run = runner._run_table
runner._run_table = lambda model, pool, table: (table.sum().item(), run(model, pool, table))[1]
with Pipeline(sys.argv[1], kernels="fused", cuda_graphs=sys.argv[2]) as pipeline:
    print(pipeline.generate("hi", modality="text", max_tokens=3, ignore_eos=True).info["usage"])
"""


@needs_gpu
def test_a_failed_capture_stops_the_start_and_its_advice_works(small_checkpoint):
    """Each in a process of its own, as torch does not recover."""

    def start(graphs):
        command = [sys.executable, "-c", UNCAPTURABLE, small_checkpoint, graphs]
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)

    with ThreadPoolExecutor(2) as starts:
        failed, advised = starts.map(start, ["true", "false"])
    assert "SetupError: a CUDA graph could not be captured" in failed.stderr
    assert "--no-cuda-graphs" in failed.stderr
    assert "'completion_tokens': 3" in advised.stdout, advised.stderr


@needs_gpu
def test_tokens_do_not_wait_for_the_dit_stages_queue(small_checkpoint):
    request = {"modality": "text", "max_tokens": 4, "ignore_eos": True}
    with Pipeline(small_checkpoint, device="cuda") as pipeline:
        pipeline.generate("a", **request)  # a first allocation may wait for the whole device
        with torch.cuda.stream(dit := pipeline._coordinator._stages.dit._stream._stream):
            torch.cuda._sleep(BUSY_CYCLES)
        pipeline.generate("b", **request)
        assert not dit.query()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is no second GPU")
def test_stages_on_gpus_that_are_not_the_current_one():
    for ar, dit in ("cuda:0", "cuda:1"), ("cuda:1", "cuda:0"):
        with Pipeline(
            reference.CHECKPOINT, dtype="float32", kernels="fused", ar_device=ar, dit_device=dit
        ) as both:
            reference.assert_matches(
                "edit_think", both.generate(**reference.request("edit_think")), "float32"
            )


@needs_gpu
def test_copies_aside_overtake_the_steps_and_a_download_behind_them_does_not():
    kv = torch.randn(2, 2, 2, 64, 32)

    def there_and_back():
        copy = upload_aside(kv, GPU)
        with side_stream(GPU):
            return Download(copy).wait().clone()

    there_and_back()  # a first allocation may wait for the whole device
    written = torch.zeros(1, device=GPU).add_(0)
    start = DeviceEvent(GPU)
    torch.cuda._sleep(BUSY_CYCLES)
    written.add_(1)
    assert torch.equal(there_and_back(), kv)
    assert not torch.cuda.current_stream(GPU).query()
    assert Download(written).wait().item() == 1
    assert DeviceEvent(GPU).seconds_since(start) > 0.1


@needs_gpu
@torch.no_grad()
def test_under_any_cap_on_memory_the_vae_gives_the_same_bytes_or_fails_by_name():
    """Some of the caps leave room for the activations, and none for cuDNN's workspace."""
    forbid_other_convolutions()
    vae = Vae(small.CONFIG.vae).to(GPU, torch.bfloat16)
    decode = partial(vae.decode, torch.randn(1, 16, 256, 256, device=GPU))
    torch.cuda.reset_peak_memory_stats(GPU)
    expected = decode().cpu()
    most, total = torch.cuda.max_memory_reserved(GPU), torch.cuda.mem_get_info(GPU)[1]
    errors = []
    try:
        for twentieths in range(2, 25):
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction(min(most * twentieths / 20 / total, 1.0), GPU)
            try:
                assert torch.equal(within_memory(decode, lambda: None).cpu(), expected)
            except VaeOutOfMemory as error:
                errors.append(error.detail)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, GPU)
    assert 0 < len(errors) < 23
    assert all("cuda:0 has no room for another" in error for error in errors)  # the observer's words
    assert torch.equal(decode().cpu(), expected)


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(SetupError, match="device cuda:99 is not available"):
        Pipeline(reference.CHECKPOINT, device="cuda:99")


@needs_gpu
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_offloading_keeps_the_bytes_when_its_copies_are_late(quantize, tmp_path, monkeypatch):
    sizes = replace(small.CONFIG.transformer, layers=5, mlp_width=256)
    write_random_checkpoint(
        tmp_path, replace(small.CONFIG, transformer=sizes), reference.CHECKPOINT / "tokenizer.json"
    )
    copy, edits = offload._copy, []
    monkeypatch.setattr(
        offload, "_copy", lambda copies: torch.cuda._sleep(BUSY_CYCLES // 100) or copy(copies)
    )
    for on in False, True:
        with Pipeline(tmp_path, device="cuda", quantize=quantize, offload=on) as pipeline:
            edits.append(small.edit(pipeline, small.noise_image()))
    assert edits[0] == edits[1]
