"""Collects the nodes of one ONNX graph, and streams its weights to a file beside it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import onnx
import torch
from onnx import TensorProto, helper
from torch import Tensor

from triton_omni.api.version import __version__

_OPSET, _IR_VERSION = 22, 10  # the first in which convolutions may be bfloat16
_TYPES = {torch.float32: TensorProto.FLOAT, torch.bfloat16: TensorProto.BFLOAT16}
_ALIGNMENT = 64

INPUT, OUTPUT = "input", "output"
SymbolicShape = Sequence[int | str]  # a name stands for a dynamic size


class GraphWriter:
    """Every method that adds a value returns the value's name."""

    def __init__(self, weights: BinaryIO, dtype: torch.dtype, metadata: dict[str, str]) -> None:
        self.dtype, self._metadata = dtype, metadata
        self._weights = weights  # a separate file, as protobuf is limited to 2 GB
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[TensorProto] = []

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def weight(self, tensor: Tensor) -> str:
        data = tensor.contiguous().flatten().view(torch.uint8).numpy()
        self._weights.write(bytes(-self._weights.tell() % _ALIGNMENT))
        constant = TensorProto(
            data_type=_TYPES[tensor.dtype], dims=tensor.shape, data_location=TensorProto.EXTERNAL
        )
        file, offset = Path(self._weights.name).name, self._weights.tell()
        for key, value in {"location": file, "offset": offset, "length": data.nbytes}.items():
            constant.external_data.add(key=key, value=str(value))
        self._weights.write(data.data)
        return self._constant(constant)

    def integers(self, *values: int) -> str:
        return self._constant(helper.make_tensor("", TensorProto.INT64, [len(values)], values))

    def floats(self, *values: float) -> str:
        return self._constant(helper.make_tensor("", TensorProto.FLOAT, [len(values)], values))

    def reshape(self, x: str, *shape: int) -> str:
        return self.node("Reshape", x, self.integers(*shape))

    def widen(self, x: str) -> str:
        """Cast from the graph's dtype to float32."""
        return x if self.dtype == torch.float32 else self.node("Cast", x, to=TensorProto.FLOAT)

    def narrow(self, x: str) -> str:
        """Cast from float32 to the graph's dtype."""
        return x if self.dtype == torch.float32 else self.node("Cast", x, to=_TYPES[self.dtype])

    def save(self, path: Path, result: str, input_shape: SymbolicShape, output_shape: SymbolicShape) -> None:
        graph = helper.make_graph(
            [*self._nodes, helper.make_node("Identity", [result], [OUTPUT], OUTPUT)],
            path.stem,
            [helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, input_shape)],
            [helper.make_tensor_value_info(OUTPUT, TensorProto.FLOAT, output_shape)],
            self._constants,
        )
        model = helper.make_model(
            graph,
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
            producer_name="triton-omni",
            producer_version=__version__,
        )
        helper.set_model_props(model, self._metadata)
        path.write_bytes(model.SerializeToString())

    def _constant(self, constant: TensorProto) -> str:
        constant.name = f"constant_{len(self._constants)}"
        self._constants.append(constant)
        return constant.name
