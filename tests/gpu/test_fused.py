"""The fused kernels beyond the trial that they get at every start, and how they are chosen."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from triton.runtime.jit import JITFunction

from tests.gpu.support import skip_unless_it_has
from tests.support import reference, small, stepping
from triton_omni import Pipeline, SetupError
from triton_omni.ar.pytorch.padded_runner import PaddedRunner
from triton_omni.ar.pytorch.runner import Runner
from triton_omni.bagel.layers import fused
from triton_omni.bagel.layers.cache import PageTable
from triton_omni.bagel.layers.fused import FUSED
from triton_omni.bagel.layers.kernels import KERNEL_NAMES, PLAIN
from triton_omni.bagel.layers.selection import choose_kernels, kernel_check
from triton_omni.bagel.loading.writer import write_random_checkpoint
from triton_omni.device.graphs import eagerly

CONFIG, TOKENIZER = small.CONFIG.transformer, reference.CHECKPOINT / "tokenizer.json"
ODD = replace(CONFIG, width=240, mlp_width=4112, heads=5, kv_heads=1, head_size=48)


@pytest.mark.parametrize("name", KERNEL_NAMES)
@pytest.mark.parametrize("quantize", [None, "int8", "fp8"])
def test_sizes_that_are_no_powers_of_two(device, name, quantize):
    skip_unless_it_has(device, quantize)
    assert kernel_check(ODD, device, torch.bfloat16, quantize).compare(FUSED, name).passed


def test_paged_steps_match_the_cpus_and_read_no_unwritten_kv(small_checkpoint, device):
    series = stepping.steps(pending=False)
    model, pool = stepping.model_and_pool(small_checkpoint, "cpu")
    expected = stepping.outcome(Runner(model, pool), model, pool, series)
    model, pool = stepping.model_and_pool(small_checkpoint, device, kernels=FUSED)
    found = stepping.outcome(PaddedRunner(model, pool, eagerly, rows=4), model, pool, series)
    stepping.assert_same_numbers(found, expected, 1e-5)


def test_a_rows_attention_ignores_its_neighbours_and_where_its_blocks_lie(device):
    torch.manual_seed(0)
    queries, kv = (torch.randn(shape).to(device, torch.bfloat16) for shape in [(3, 4, 32), (2, 2, 640, 32)])
    blocks, lengths = torch.arange(40, device=device), torch.tensor([640, 333, 1], device=device)
    together = FUSED.paged_attention(queries, kv, PageTable(blocks.repeat(3, 1), lengths))
    moved = kv.unflatten(2, (40, 16)).flip(2).flatten(2, 3)
    alone = FUSED.paged_attention(queries[1:2], moved, PageTable(blocks.flip(0)[None, :21], lengths[1:2]))
    assert torch.equal(alone[0], together[1])


def test_a_row_of_zeros_stays_zero_in_eight_bits(device):
    values, scales = FUSED.quantise(torch.zeros(2, 128, device=device), torch.int8)
    assert not values.any()
    assert scales.isfinite().all()


def a_little_off(gate_up, into, separate_rows):
    return 1.02 * PLAIN.swiglu(gate_up, into, separate_rows)


def not_a_number(gate_up, into, separate_rows):
    return torch.nan * PLAIN.swiglu(gate_up, into, separate_rows)


def uncompilable(*_):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("kernel", "named"),
    [
        (a_little_off, "is 0.02"),
        (not_a_number, "is nan"),
        (uncompilable, "failed with RuntimeError .Failed to"),
    ],
)
def test_a_faulty_kernel_stops_a_fused_start(device, monkeypatch, kernel, named):
    monkeypatch.setattr(fused, "FUSED", replace(FUSED, swiglu=kernel))
    with pytest.raises(SetupError, match=f"kernels is fused, but the fused kernel swiglu {named}"):
        choose_kernels("fused", CONFIG, device, torch.bfloat16, None)


def test_a_host_that_can_compile_nothing_runs_plain_and_says_so(device, monkeypatch, caplog):
    monkeypatch.setattr(type(fused.norm._add_norm), "run", lambda *_, **__: uncompilable())
    monkeypatch.setattr("triton_omni.bagel.layers.selection._FUSED_BY_DEFAULT", ("cuda", "cpu"))
    assert str(choose_kernels("auto", CONFIG, device, torch.bfloat16, None)) == "plain"
    assert "Failed to find C compiler" in caplog.text


def test_under_auto_it_is_named_and_replaced(small_checkpoint, monkeypatch, caplog):
    monkeypatch.setattr(fused, "FUSED", replace(FUSED, swiglu=a_little_off))
    monkeypatch.setattr("triton_omni.bagel.layers.selection._FUSED_BY_DEFAULT", ("cuda", "cpu"))
    request = {"num_inference_steps": 2, "seed": 0, "return_latent": True}
    with caplog.at_level(logging.WARNING), Pipeline(small_checkpoint, dtype="float32") as pipeline:
        result = pipeline.generate("a cat", **request)
    assert "the fused kernel swiglu is 0.02" in caplog.text
    assert result.info["fingerprint"]["kernels"] == "fused except swiglu"
    with Pipeline(small_checkpoint, dtype="float32", kernels="plain") as pipeline:
        assert result.latent == pytest.approx(pipeline.generate("a cat", **request).latent, abs=1e-4)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_no_request_compiles_a_kernel(device, tmp_path, monkeypatch, quantize):
    """The interpreter compiles nothing, so this notes what the compiler would specialise each launch on."""
    forms = set()
    kind = type(fused.norm._add_norm)
    run = kind.run

    def noting(kernel, *arguments, **options):
        forms.add((kernel.fn.__name__, *specialisation(kernel, arguments)))
        return run(kernel, *arguments, **options)

    monkeypatch.setattr(kind, "run", noting)
    config = replace(CONFIG, mlp_width=208)  # a GPU's 8-bit products need multiples of 16
    choose_kernels("fused", config, device, torch.bfloat16, quantize)
    at_start = set(forms)
    write_random_checkpoint(tmp_path, replace(small.CONFIG, transformer=config), TOKENIZER)
    with Pipeline(tmp_path, kernels="fused", quantize=quantize) as pipeline, ThreadPoolExecutor(3) as clients:
        for digits, side in (1, 16), (14, 48), (30, 64), (2100, 16):
            size = {"width": side, "height": 16, "num_inference_steps": 2}
            pipeline.generate("7" * digits, small.noise_image(size=(side, 40)), **size)
        list(clients.map(lambda n: pipeline.generate(" a" * n, modality="text", max_tokens=3), (1, 15, 16)))
    assert len(at_start) >= 6
    assert forms == at_start


def specialisation(kernel, arguments):

    exempt = (
        kernel.do_not_specialize if isinstance(kernel, JITFunction) else kernel.kwargs["do_not_specialize"]
    )
    for name, value in zip(kernel.arg_names, arguments, strict=True):
        if isinstance(value, torch.Tensor):
            yield value.dtype, name in exempt or value.data_ptr() % 16 == 0
        elif name not in exempt:
            yield value
