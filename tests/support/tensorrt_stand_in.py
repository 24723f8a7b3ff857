"""A stand-in for the `tensorrt` package, on onnxruntime and the CPU. It is not TensorRT.

It has the calls that we make and their ways of failing: most report by returning False or None, and a
context that refuses a shape keeps its last one. Tensors pass by address, as they do in the real one.
"""

import ctypes
import enum
import pickle
from types import SimpleNamespace

import numpy as np

from tests.support.widening import session, widened

__version__ = "10.14.1.48"

NetworkDefinitionCreationFlag = enum.IntEnum("NetworkDefinitionCreationFlag", {"STRONGLY_TYPED": 1})
BuilderFlag = enum.Enum("BuilderFlag", ["TF32"])
PreviewFeature = enum.Enum("PreviewFeature", ["RUNTIME_ACTIVATION_RESIZE_10_10"])
ExecutionContextAllocationStrategy = enum.Enum(
    "ExecutionContextAllocationStrategy", ["STATIC", "USER_MANAGED"]
)

executed = []  # the input shape of every run


class Logger:
    WARNING = 2

    def __init__(self, min_severity):
        self.min_severity = min_severity


class Builder:
    def __init__(self, logger):
        self.logger = logger

    def create_network(self, flags=0):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return SimpleNamespace(model=None)

    def create_optimization_profile(self):
        shapes = {}
        return SimpleNamespace(shapes=shapes, set_shape=lambda name, *three: shapes.update({name: three}))

    def create_builder_config(self):
        config = SimpleNamespace(flags={BuilderFlag.TF32}, profiles=[], previews={})
        config.clear_flag, config.add_optimization_profile = config.flags.discard, config.profiles.append
        config.set_preview_feature = config.previews.__setitem__
        return config

    def build_serialized_network(self, network, config):
        if network.model is None or not config.profiles:
            return None
        plan = {"model": network.model, "shapes": config.profiles[0].shapes}
        plan["resizes"] = any(config.previews.values())
        return memoryview(pickle.dumps({**plan, "tf32": BuilderFlag.TF32 in config.flags}))


class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._errors = network, []

    def parse_from_file(self, model):
        assert isinstance(model, str)
        try:
            self._network.model = widened(model)
        except Exception as error:
            self._errors.append(error)
        return not self._errors

    @property
    def num_errors(self):
        return len(self._errors)

    def get_error(self, index):
        return self._errors[index]


class Runtime:
    def __init__(self, logger):
        self.logger = logger

    def deserialize_cuda_engine(self, serialized):
        plan = pickle.loads(serialized)
        return SimpleNamespace(create_execution_context=lambda strategy: _Context(plan, strategy))


class _Context:
    def __init__(self, plan, strategy):
        assert strategy is ExecutionContextAllocationStrategy.USER_MANAGED
        self._session, self._shapes = session(plan["model"]), plan["shapes"]
        self._resizes = plan["resizes"]
        self._input, self._addresses, self._scratch = None, {}, 0

    def set_input_shape(self, name, shape):
        smallest, _, largest = self._shapes[name]
        if not all(low <= size <= high for low, size, high in zip(smallest, shape, largest, strict=True)):
            return False
        self._input = shape
        return True

    def get_tensor_shape(self, name):
        return self._session.run([name], {"input": np.zeros(self._input, np.float32)})[0].shape

    def update_device_memory_size_for_shapes(self):
        return int(np.prod(self._input if self._resizes else self._shapes["input"][2]))

    def set_device_memory(self, memory, size):
        self._scratch = size if memory else 0

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return name in ("input", "output")

    def execute_async_v3(self, stream_handle):
        if len(self._addresses) < 2 or self._scratch < self.update_device_memory_size_for_shapes():
            return False
        data = ctypes.string_at(self._addresses["input"], 4 * int(np.prod(self._input)))
        (result,) = self._session.run(None, {"input": np.frombuffer(data, np.float32).reshape(self._input)})
        ctypes.memmove(self._addresses["output"], result.ctypes.data, result.nbytes)
        executed.append(self._input)
        return True
