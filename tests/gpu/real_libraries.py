"""`make gpu-test`: the engines' tests and the reference cases on the real libraries, or a failure."""

import os
import subprocess
import sys

_NEEDED = (
    "tensorrt_llm",
    "tensorrt",
    "transformers",
    "triton_omni",
    "pytest",
    "pytest_timeout",
    "hypothesis",
)
_TESTS = (
    "tests/integration/ar",
    "tests/system/engines/test_trtllm.py",
    "tests/gpu/test_cuda.py",
    "tests/gpu/test_plans.py",
)


def _works(code):
    """In a process of its own, as importing TensorRT-LLM starts MPI."""
    return not subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=900).returncode


def main():
    missing = [name for name in _NEEDED if not _works(f"import {name}")]
    if not _works("import torch; assert torch.cuda.is_available()"):
        missing.append("a GPU")
    if missing:
        sys.exit(
            f"gpu-test: nothing was run, as {sys.executable} lacks {', '.join(missing)}; see CONTRIBUTING.md"
        )
    environment = {**os.environ, "TRITON_OMNI_TEST_REAL_LIBRARIES": "1"}
    command = [sys.executable, "-m", "pytest", "-rPa", "--timeout=1800", *_TESTS, *sys.argv[1:]]
    sys.exit(subprocess.run(command, env=environment).returncode)


if __name__ == "__main__":
    main()
