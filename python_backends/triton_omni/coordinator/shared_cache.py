"""Carries out the span cache's decisions on the store, for the threads of many requests."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triton_omni.api.errors import Reason, SetupError, StageFailed
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.span_cache import SpanCache
from triton_omni.coordinator.span_keys import SpanKeys
from triton_omni.jobs.ticket import Ticket
from triton_omni.kv.store import Store
from triton_omni.runtime.metrics import Metric, Metrics

_log = logging.getLogger(__name__)


class SharedCache:
    def __init__(
        self, store: Store, budget: int | None, store_bytes: int, metrics: Metrics, agree: Callable[[], bool]
    ) -> None:
        """The cache is bypassed unless the stages `agree` on the model, as a hit would hide a mismatch."""
        budget = store_bytes // 2 if budget is None else int(budget)
        if budget > store_bytes:
            raise SetupError(
                f"span_cache_bytes is {budget}, but the cache is a part of the KV store, "
                f"and kv_store_bytes is {store_bytes}"
            )
        self.is_on, self._stages_agree = budget > 0, agree
        self._cache, self._store, self._metrics = SpanCache(budget, store_bytes), store, metrics
        self._lock = threading.Lock()  # not the coordinator's, which must never wait for a store
        metrics.record(Metric.SPAN_CACHE_BYTES, 0)
        metrics.record(Metric.CACHE_HITS_TOTAL, 0)

    @contextmanager
    def changing(self) -> Iterator[SpanCache]:
        """Keys are released under the lock, so that nobody counts on room that is not yet there."""
        with self._lock:
            yield self._cache
            for key in self._cache.take_freed():
                self._store.release(key)
            self._metrics.record(Metric.SPAN_CACHE_BYTES, self._cache.held_bytes)

    @contextmanager
    def acquire(self, context: RequestContext, lease: int, keys: SpanKeys) -> Iterator["CacheHandle"]:
        """Pin the hits of a request that has been granted `lease`, and has not yet written to the store."""
        if not (self.is_on and lease and self._stages_agree()):
            yield CacheHandle(None, context, keys, {})
            return
        try:
            with self.changing() as cache:
                usable = keys.usable(cache)
                found = cache.enter(context.id, lease, usable.values())
            self._metrics.record(Metric.CACHE_HITS_TOTAL, len(found))
            hits = {span: found[key] for span, key in usable.items()}
            yield CacheHandle(self, context, keys, hits)
        finally:
            with self.changing() as cache:
                cache.leave(context.id)

    def drop_adapter(self, digest: str) -> None:
        with self.changing() as cache:
            cache.drop_adapter(digest)

    def close(self) -> None:
        with self.changing() as cache:
            cache.evict_idle()


class CacheHandle:
    """One request's dealings with the cache. Spans go by their numbers in its tree."""

    def __init__(
        self,
        shared: SharedCache | None,
        context: RequestContext,
        keys: SpanKeys,
        hits: dict[int, Ticket],
    ) -> None:
        self._shared, self._context, self._keys, self._parents = shared, context, keys.keys, keys.parents
        self.hits = hits
        self._borrowed = bool(hits)

    def offer(self, span: int, ticket: Ticket, adapter: str) -> Ticket:
        """Return the ticket to go on with, for a span that has just been computed."""
        if self._shared is None or span not in self._keys:
            return ticket
        key, parent = self._keys[span], self._parents[span]
        with self._shared.changing() as cache:
            parent_key = None if parent is None else self._keys[parent]
            kept = cache.offer(self._context.id, key, parent_key, ticket, adapter)
            if kept is None:
                return ticket
            self._context.hand_over(ticket.blob.key)
        self._borrowed |= kept != ticket
        return kept

    def withdraw(self) -> None:
        """A request that runs again does so without the cache, in which it would pin its spans twice."""
        if self._shared:
            with self._shared.changing() as cache:
                cache.drop_pinned(self._context.id)
        self._shared, self.hits = None, {}

    def withdraw_after(self, error: StageFailed) -> bool:
        """Return whether the cache may be to blame. If so, the request should run again, and without it."""
        lost, full = error.reason is Reason.KV_LOST, error.reason is Reason.STORE_FULL
        if self._shared is None or not (lost or full):
            return False
        with self._shared.changing() as cache:
            to_blame = self._borrowed if lost else cache.evict_idle()
        self.withdraw()
        if to_blame:
            _log.warning("request %s runs again without the span cache: %s", self._context.request_id, error)
        return to_blame
