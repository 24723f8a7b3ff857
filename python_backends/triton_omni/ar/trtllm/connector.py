"""TensorRT-LLM's KV connector. It reports no copy as asynchronous, as an idle executor never polls."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tensorrt_llm._torch.pyexecutor.kv_cache_connector import (
    KvCacheConnectorScheduler,
    KvCacheConnectorWorker,
)
from torch import Tensor

from triton_omni.ar.trtllm.handoff import HandoffRegistry

_Loads = list[tuple[int, list[int]]]  # a request's salt and its blocks


_one_at_a_time = threading.Lock()
_registries: list[HandoffRegistry] = []


@contextmanager
def using(handoffs: HandoffRegistry) -> Iterator[None]:
    """Connectors made within the block use `handoffs`. The library makes them by name, with no options."""
    with _one_at_a_time:
        _registries.append(handoffs)
        try:
            yield
        finally:
            _registries.clear()


def _current_registry() -> HandoffRegistry:
    if not _registries:
        raise RuntimeError("the KV connector was made in another process than the AR stage's")
    return _registries[0]


class Scheduler(KvCacheConnectorScheduler):  # type: ignore[misc]
    def __init__(self, llm_args: object) -> None:
        super().__init__(llm_args)
        self._handoffs = _current_registry()
        self._loads: _Loads = []

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        return self._handoffs.match(_salt_id(request), num_computed_tokens), False

    def update_state_after_alloc(self, request: Any, block_ids: list[int]) -> None:
        self._loads.append((_salt_id(request), list(block_ids)))

    def build_connector_meta(self, scheduler_output: Any) -> _Loads:
        self._handoffs.note_progress()  # it is called at every step
        self._drop_unscheduled_records(scheduler_output)
        loads, self._loads = self._loads, []
        return loads

    def request_finished(self, request: Any, cache_block_ids: list[int]) -> bool:
        self._handoffs.extract(_salt_id(request), cache_block_ids, request.get_tokens(0))
        return False  # the copy is over, so the blocks are free

    def _drop_unscheduled_records(self, step: Any) -> None:
        """Delete the library's records of requests outside `step`. It leaks them, and remakes a lost one."""
        if step is not None:
            scheduled = {request.request_id for request in (*step.new_requests, *step.cached_requests)}
            for request_id in self._handoffs.library_records.keys() - scheduled:
                del self._handoffs.library_records[request_id]


class Worker(KvCacheConnectorWorker):  # type: ignore[misc]
    def __init__(self, llm_args: object) -> None:
        super().__init__(llm_args)
        self._handoffs = _current_registry()

    def register_kv_caches(self, kv_cache_tensor: Tensor) -> None:
        self._handoffs.pool_tensor = kv_cache_tensor

    def start_load_kv(self, stream: object) -> None:
        for salt_id, blocks in self.get_connector_meta() or ():
            self._handoffs.load(salt_id, blocks)

    def wait_for_layer_load(self, layer_idx: int, stream: object) -> None:
        pass

    def save_kv_layer(self, layer_idx: int, stream: object) -> None:
        pass

    def wait_for_save(self, stream: object) -> None:
        self._handoffs.choose()  # this is the only call between the logits processors and the sampler

    def get_finished(
        self, finished_gen_req_ids: list[int], started_loading_req_ids: list[int]
    ) -> tuple[list[int], list[int]]:
        return list(finished_gen_req_ids), list(started_loading_req_ids)


def _salt_id(request: object) -> int:
    """Return the salt, our only id that every callback can read. If it is missing, only that job fails."""
    return getattr(request, "cache_salt_id", None) or 0
