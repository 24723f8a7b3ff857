from pathlib import Path

import numpy as np
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state

from triton_omni import SetupError
from triton_omni.serving.common.numpy_check import check_numpy
from triton_omni.serving.launcher.installation import pytriton_folder


def test_numpy_2_is_refused_only_for_a_program_that_was_built_before_it(monkeypatch):
    """ONNX Runtime stands in for a newer stub: it passes arrays through a pybind11 that knows numpy 2."""
    bundled = next(pytriton_folder().glob("tritonserver/python_backend_stubs/*/triton_python_backend_stub"))
    check_numpy(bundled)
    monkeypatch.setattr(np, "__version__", "2.5.2")
    check_numpy(Path(onnxruntime_pybind11_state.__file__))
    with pytest.raises(SetupError, match=r"numpy is 2\.5\.2"):
        check_numpy(bundled)
