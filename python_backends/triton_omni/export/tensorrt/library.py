"""All calls to the TensorRT library."""

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from triton_omni.api.errors import SetupError, StageFailed
from triton_omni.export.onnx_writer import INPUT, OUTPUT
from triton_omni.export.tensorrt import gpu


def version() -> str:
    return str(_tensorrt().__version__)


def build(graph: Path, shapes: Sequence[tuple[int, ...]], device: torch.device, *, tf32: bool) -> bytes:
    """Build a plan in the graph's own types. `shapes` are the input's smallest, usual and largest."""
    trt = _tensorrt()
    with gpu.working_on(device):
        builder = trt.Builder(_logger(trt))
        network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
        parser = trt.OnnxParser(network, _logger(trt))
        if not parser.parse_from_file(str(graph)):
            faults = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
            raise SetupError(f"TensorRT cannot read {graph}: {faults}")
        profile, config = builder.create_optimization_profile(), builder.create_builder_config()
        profile.set_shape(INPUT, *shapes)
        config.add_optimization_profile(profile)
        # Without this feature of TensorRT 10.10, every shape takes the scratch memory of the largest.
        if (resize := getattr(trt.PreviewFeature, "RUNTIME_ACTIVATION_RESIZE_10_10", None)) is not None:
            config.set_preview_feature(resize, True)
        if not tf32:
            config.clear_flag(trt.BuilderFlag.TF32)
        plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise SetupError(f"TensorRT could not build a plan from {graph}; its log is above")
    return bytes(memoryview(plan))


class Engine:
    """A loaded plan, for one thread at a time. It takes scratch memory from torch, only during a call."""

    def __init__(self, name: str, plan: bytes, device: torch.device) -> None:
        trt, self._name = _tensorrt(), name
        with gpu.working_on(device):
            self._runtime = trt.Runtime(_logger(trt))  # which must outlive the engine
            self._engine = self._runtime.deserialize_cuda_engine(plan)
            strategy = trt.ExecutionContextAllocationStrategy.USER_MANAGED
            self._context = None if self._engine is None else self._engine.create_execution_context(strategy)
        if self._context is None:
            raise SetupError(f"TensorRT could not load {name}; is the GPU's memory full?")

    def run(self, x: Tensor) -> Tensor:
        context: Any = self._context
        x = x.float().contiguous()
        with gpu.working_on(x.device) as stream:
            # After a refusal the context keeps its last shape, and would read `x` as that.
            if not context.set_input_shape(INPUT, tuple(x.shape)):
                raise StageFailed(f"{self._name} does not take the shape {list(x.shape)}")
            y = x.new_empty(tuple(context.get_tensor_shape(OUTPUT)))
            scratch = x.new_empty(context.update_device_memory_size_for_shapes(), dtype=torch.uint8)
            context.set_device_memory(scratch.data_ptr(), len(scratch))
            if not (
                context.set_tensor_address(INPUT, x.data_ptr())
                and context.set_tensor_address(OUTPUT, y.data_ptr())
                and context.execute_async_v3(stream)
            ):
                raise StageFailed(f"TensorRT could not run {self._name}; see the server's log")
        return y


def _tensorrt() -> Any:
    try:
        import tensorrt
    except (ImportError, OSError) as error:
        raise SetupError(f"TensorRT plans need the tensorrt package, as in the GPU image: {error}") from None
    return tensorrt


@cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given, for as long as the process lives."""
    return trt.Logger(trt.Logger.WARNING)
