"""onnxruntime has few bfloat16 kernels on a CPU, so it runs such a graph with every type made float32."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper


def widened(path):
    model = onnx.load(path)
    for constant in model.graph.initializer:
        if constant.data_type == TensorProto.BFLOAT16:
            bits = np.frombuffer(constant.raw_data, np.uint16).astype(np.uint32) << 16
            values = bits.view(np.float32).reshape(constant.dims)
            constant.CopyFrom(numpy_helper.from_array(values, constant.name))
    for node in model.graph.node:
        if node.op_type == "Cast":
            node.attribute[0].i = TensorProto.FLOAT
    return model.SerializeToString()


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
