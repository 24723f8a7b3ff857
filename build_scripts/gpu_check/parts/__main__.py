"""Runs one part in this process. Rows go to standard output, and all else goes to standard error."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import asdict

import torch

from build_scripts.gpu_check.parts import (
    adapter,
    correctness,
    graphs,
    interleaved,
    memory,
    neighbours,
    parallel,
    preemption,
    previews,
    served,
    speed,
    training,
)
from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.workload import Workload


def _rows(name: str, workload: Workload) -> Iterator[Row]:
    match name:
        case "kernels":
            return correctness.kernels(workload)
        case "tests":
            return correctness.tests("tests/gpu", "--ignore", correctness.REFERENCE_TESTS)
        case "reference":
            return correctness.tests(correctness.REFERENCE_TESTS)
        case "fused" | "plain":
            return speed.measure(workload, name, None)
        case "neighbours":
            return neighbours.compare(workload)
        case "served":
            return served.measure(workload)
        case "graphs":
            return graphs.compare(workload)
        case "preemption":
            return preemption.compare(workload)
        case "previews":
            return previews.compare(workload)
        case "adapter":
            return adapter.compare(workload)
        case "training":
            return training.compare(workload)
        case "interleaved":
            return interleaved.compare(workload)
        case "offloading":
            return memory.offloading(workload)
        case "memory":
            return memory.plans(workload)
        case "parallel":
            return parallel.compare(workload)
    return speed.measure(workload, "fused", name)


def main() -> None:
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    logging.basicConfig(level=logging.INFO)
    with os.fdopen(os.dup(1), "w", buffering=1) as rows:
        os.dup2(2, 1)
        for row in _rows(sys.argv[1], Workload.of_this_host()):
            print(json.dumps(asdict(row)), file=rows)


if __name__ == "__main__":
    main()
