"""`--kernels fused` on a CPU. tests/gpu runs whole requests through these kernels."""

import pytest

from triton_omni import Pipeline, SetupError

interpreter = pytest.importorskip("triton_omni.bagel.layers.fused.interpreter")


def test_they_need_the_interpreter(small_checkpoint, monkeypatch):
    monkeypatch.setattr(interpreter, "INTERPRETED", False)
    with pytest.raises(SetupError, match="kernels is fused, but cpu runs them only with TRITON_INTERPRET=1"):
        Pipeline(small_checkpoint, device="cpu", kernels="fused")
