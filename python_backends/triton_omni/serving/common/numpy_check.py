"""Checks that Triton's Python backend can read this Python's numpy arrays."""

from pathlib import Path

import numpy as np

from triton_omni.api.errors import SetupError

# A pybind11 that predates numpy 2 imports this module by its whole name. Later ones put the name together.
_OLD_PYBIND11 = b"numpy.core.multiarray"


def check_numpy(stub: Path) -> None:
    """Refuse numpy 2 if `stub`, the backend's program, would start with it and then corrupt tensors."""
    if not np.__version__.startswith("1.") and _OLD_PYBIND11 in stub.read_bytes():
        raise SetupError(
            f"numpy is {np.__version__}, but this Triton's Python backend was built for numpy 1 and would "
            "corrupt tensors; run `pip install 'numpy<2'`, or use a newer Triton"
        )
