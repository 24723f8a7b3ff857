"""TensorRT-LLM's KV connector. Every copy is synchronous, as an idle executor never polls for one."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from tensorrt_llm._torch.pyexecutor.kv_cache_connector import (
    KvCacheConnectorScheduler,
    KvCacheConnectorWorker,
)
from torch import Tensor

from triton_omni.ar.exchange import Exchange

_Loads = list[tuple[int, list[int]]]  # a request's salt and its blocks


@dataclass(frozen=True)
class Wiring:
    exchange: Exchange
    pools: list[Tensor] = field(default_factory=list)  # as the library registers them


_one_at_a_time = threading.Lock()
_wiring: list[Wiring] = []


@contextmanager
def wired(exchange: Exchange) -> Iterator[Wiring]:
    """Connectors made within the block use `exchange`. The library makes them by name, with no options."""
    with _one_at_a_time:
        _wiring.append(Wiring(exchange))
        try:
            yield _wiring[0]
        finally:
            _wiring.clear()


def _current_wiring() -> Wiring:
    if not _wiring:
        raise RuntimeError("the KV connector was made in another process than the AR stage's")
    return _wiring[0]


class Scheduler(KvCacheConnectorScheduler):  # type: ignore[misc]
    def __init__(self, llm_args: object) -> None:
        super().__init__(llm_args)
        self._exchange = _current_wiring().exchange
        self._loads: _Loads = []

    def get_num_new_matched_tokens(self, request: Any, num_computed_tokens: int) -> tuple[int, bool]:
        return self._exchange.match(_salt_id(request), num_computed_tokens), False

    def update_state_after_alloc(self, request: Any, block_ids: list[int]) -> None:
        self._loads.append((_salt_id(request), list(block_ids)))

    def build_connector_meta(self, scheduler_output: object) -> _Loads:
        self._exchange.stirred()  # it is called at every step
        loads, self._loads = self._loads, []
        return loads

    def request_finished(self, request: Any, cache_block_ids: list[int]) -> bool:
        self._exchange.extract(_salt_id(request), cache_block_ids, request.get_tokens(0))
        return False  # the copy is over, so the blocks are free


class Worker(KvCacheConnectorWorker):  # type: ignore[misc]
    def __init__(self, llm_args: object) -> None:
        super().__init__(llm_args)
        self._wiring = _current_wiring()

    def register_kv_caches(self, kv_cache_tensor: Tensor) -> None:
        self._wiring.pools.append(kv_cache_tensor)

    def start_load_kv(self, stream: object) -> None:
        for salt_id, blocks in self.get_connector_meta() or ():
            self._wiring.exchange.load(salt_id, blocks)

    def wait_for_layer_load(self, layer_idx: int, stream: object) -> None:
        pass

    def save_kv_layer(self, layer_idx: int, stream: object) -> None:
        pass

    def wait_for_save(self, stream: object) -> None:
        pass

    def get_finished(
        self, finished_gen_req_ids: list[int], started_loading_req_ids: list[int]
    ) -> tuple[list[int], list[int]]:
        return list(finished_gen_req_ids), list(started_loading_req_ids)


def _salt_id(request: object) -> int:
    """The only mark of ours that every callback can read. Without it the job fails, and not the executor."""
    return getattr(request, "cache_salt_id", None) or 0
