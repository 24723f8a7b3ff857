"""Compares each fused kernel with its plain counterpart, and runs the GPU tests."""

import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from xml.etree import ElementTree

import torch

from build_scripts.gpu_check.report import Row
from build_scripts.gpu_check.verdicts import check
from build_scripts.gpu_check.workload import Workload
from triton_omni.bagel.layers.selection import kernel_check

REFERENCE_TESTS = "tests/gpu/test_reference_cases.py"


def kernels(workload: Workload) -> Iterator[Row]:
    from triton_omni.bagel.layers.fused import FUSED  # This must wait until TRITON_INTERPRET is set.

    yield Row("Device", workload.device_name)
    yield Row("torch; triton", f"{torch.__version__}; {metadata.version('triton')}")
    for dtype, quantize in [(torch.float32, None), *((torch.bfloat16, q) for q in (None, "int8", "fp8"))]:
        if not workload.can_quantize(quantize):
            continue
        checker = kernel_check(workload.config.transformer, workload.device, dtype, quantize)
        for name in checker.names:
            found = checker.compare(FUSED, name)
            title = f"{name} in {quantize or dtype}, from its plain version"
            yield check(title, found.error, found.passed, f"limit {found.tolerance:g}")


def tests(*arguments: str) -> Iterator[Row]:
    """Run pytest. Yield a row for each failure and each figure that a test records, then the counts."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        options = ["-v", "--durations=5", "-o", "junit_family=legacy", f"--junitxml={results}"]
        # The host's other plugins may import packages that need its own numpy, which the kit hides.
        command = [sys.executable, "-m", "pytest", "-p", "pytest_timeout", *options, *arguments]
        environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        status = subprocess.run(command, env=environment, check=False).returncode
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    counts: Counter[str] = Counter()
    for case in cases:
        faults = case.findall("failure") + case.findall("error")
        counts["failed" if faults else "skipped" if case.findall("skipped") else "passed"] += 1
        for fault in faults:
            yield Row(case.attrib["name"], "", "", "FAILED", fault.get("message", "").partition("\n")[0])
        for figure in case.iter("property"):
            yield Row(figure.attrib["name"], figure.attrib["value"])
    summary = ", ".join(f"{counts[outcome]} {outcome}" for outcome in ("passed", "failed", "skipped"))
    yield check("Tests", summary, not status)
