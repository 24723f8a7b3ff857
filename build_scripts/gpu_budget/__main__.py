"""Prints each count for the plain and the fused kernels, and fails if one is over its budget."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from build_scripts.gpu_budget.binaries import compile_all
from build_scripts.gpu_budget.neighbours import changed_shapes
from build_scripts.gpu_budget.steps import decoding_step, guided_step
from triton_omni.bagel.layers.fused import FUSED
from triton_omni.bagel.layers.kernels import PLAIN, Kernels
from triton_omni.bagel.layers.selection import KernelCheck
from triton_omni.tools.bench.models import BAGEL_7B

_ARCHITECTURES, _FIRST_WITH_FP8 = (80, 89, 90, 100), 89
# Each entry has the model's dtype, its projections' 8-bit format, and the dtype of their sums.
_PRECISIONS = [
    (torch.float32, None, torch.float32),
    (torch.bfloat16, None, torch.bfloat16),
    (torch.bfloat16, torch.int8, torch.int32),
    (torch.bfloat16, torch.float8_e4m3fn, torch.bfloat16),
]


@dataclass(frozen=True)
class Line:
    name: str
    value: float
    budget: float
    binds_plain: bool = False


def _counts(kernels: Kernels) -> Iterator[Line]:
    whole, fp8 = (guided_step(BAGEL_7B, kernels, 1024, fp8=fp8, graphs=False) for fp8 in (False, True))
    replayed = guided_step(BAGEL_7B, kernels, 512, fp8=False, graphs=True)
    decoding = decoding_step(BAGEL_7B, kernels, rows=16, context=5000)
    yield Line("A guided 1024² step: launches", whole.launches, 750)
    yield Line("  elementwise traffic, GB", whole.elementwise_bytes / 1e9, 55)
    yield Line("The same in fp8: launches", fp8.launches, 900)
    yield Line("  all traffic against bfloat16's, GB", fp8.all_bytes / 1e9, whole.all_bytes / 1e9)
    yield Line("A guided 512² step with its graph: launches from the host", replayed.launches, 100)
    yield Line("A decoding step of 16 rows at 5,000 tokens: launches", decoding.launches, 400)
    yield Line("  KV copied, GB", decoding.kv_copied_bytes / 1e9, 0)
    yield Line("Host syncs in these steps", sum(step.syncs for step in (whole, fp8, replayed, decoding)), 0)
    changed = changed_shapes(BAGEL_7B, kernels)
    yield Line("neighbours: kernels with another shape in a crowd", len(changed), 0, binds_plain=True)


def _check_counts() -> Iterator[bool]:
    print(f"{'Counted on fake tensors':<60}{'Plain':>8}{'Fused':>8}{'Budget':>8}", flush=True)
    for plain, fused in zip(_counts(PLAIN), _counts(FUSED), strict=True):
        figures = "".join(f"{round(figure, 1):>8g}" for figure in (plain.value, fused.value, fused.budget))
        passed = max(fused.value, plain.value if plain.binds_plain else 0) <= fused.budget
        print(f"{fused.name:<60}{figures}{'' if passed else '  EXCEEDED'}", flush=True)
        yield passed


def _check_binaries() -> Iterator[bool]:
    for architecture in _ARCHITECTURES:
        checks = [
            KernelCheck(BAGEL_7B.transformer, torch.device("cpu"), dtype, into, sums)
            for dtype, into, sums in _PRECISIONS
            if into != torch.float8_e4m3fn or architecture >= _FIRST_WITH_FP8
        ]
        binaries = [(check, binary) for check in checks for binary in compile_all(check, architecture)]
        faulty = [(check, each) for check, each in binaries if each.spilled_bytes or not each.loads_128_bits]
        registers = max(binary.registers for _, binary in binaries)
        verdict = f"{len(faulty)} spill or load narrowly" if faulty else "no spills, 128-bit loads"
        print(
            f"sm_{architecture}: {len(binaries)} kernels, at most {registers} registers; {verdict}",
            flush=True,
        )
        for check, binary in faulty:
            print(f"  in {check.into or check.dtype}: {binary}")
        yield not faulty


def main() -> None:
    sys.exit(0 if all([*_check_binaries(), *_check_counts()]) else "over budget")


if __name__ == "__main__":
    main()
