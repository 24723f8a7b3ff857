"""The reference cases through real TensorRT plans. They run wherever TensorRT and a GPU are."""

import importlib.util

import pytest
import torch

from build_scripts import build_plans as script
from tests.support import reference
from tests.support.server import Server


@pytest.mark.skipif(
    not (importlib.util.find_spec("tensorrt") and torch.cuda.is_available()), reason="no TensorRT, or no GPU"
)
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_reference_cases_through_real_plans(graphs, tmp_path, dtype):
    script.main([str(graphs / dtype), "--out", str(tmp_path)], standalone_mode=False)
    flags = ("--dtype", dtype, "--device", "cuda", "--tensorrt-plans", tmp_path)
    with Server("--model", reference.CHECKPOINT, *flags) as server:
        assert server.log.count("runs as the TensorRT plan") == 3
        for name in reference.CASES:
            reference.assert_matches(name, server.client.generate(**reference.request(name)), dtype)
