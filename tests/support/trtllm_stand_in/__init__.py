"""A stand-in for TensorRT-LLM 1.2. It is not the library, and proves nothing about the library's kernels.

transformers' stock Qwen3 computes; the pool's layout, the order of the connector's calls and the ways to
fail are those that the library's source shows. Our engine and connector run against it unchanged.
"""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec

from tests.support.trtllm_stand_in import api


def modules():
    """What to put in `sys.modules`."""
    contents = {
        "tensorrt_llm": [api.LLM, api.SamplingParams],
        "tensorrt_llm.inputs": [],
        "tensorrt_llm.inputs.utils": [api.get_cache_salt_id],
        "tensorrt_llm.llmapi": [],
        "tensorrt_llm.llmapi.llm_args": [api.CudaGraphConfig, api.KvCacheConfig, api.KvCacheConnectorConfig],
        "tensorrt_llm._torch": [],
        "tensorrt_llm._torch.pyexecutor": [],
        "tensorrt_llm._torch.pyexecutor.kv_cache_connector": [
            api.KvCacheConnectorScheduler,
            api.KvCacheConnectorWorker,
        ],
    }
    made = {name: module_from_spec(ModuleSpec(name, None)) for name in contents}
    for name, members in contents.items():
        vars(made[name]).update({member.__name__: member for member in members})
    made["tensorrt_llm"].__version__ = "1.2.1"
    return made


def install():
    sys.modules.update(modules())
