"""The Mooncake store. Entries lie in the memory of their key's owner, so a stage's death loses none."""

import secrets
from collections.abc import Sequence
from pathlib import Path

from triton_omni.api.errors import Reason, StageFailed
from triton_omni.jobs.ticket import Blob
from triton_omni.kv.mooncake import names
from triton_omni.kv.mooncake.client import Absent, Buffer, MooncakeClient, Unavailable
from triton_omni.kv.mooncake.open_keys import OpenKeys
from triton_omni.kv.mooncake.retrier import Retrier
from triton_omni.kv.store import ALREADY_FILLED, SharedMemoryStore, check_bytes, check_size, describe
from triton_omni.settings import Settings

_OUTAGE_S = 5.0
# Mooncake reports success for a put that it ignored. A random signature at the end shows which put won.
_SIGNATURE_BYTES = 16
# Its allocator rounds sizes up by as much as an eighth and leaves holes, and it evicts from 90% full.
_SEGMENT_PER_BUDGET, _SEGMENT_EXTRA_BYTES = 1.5, 16 << 20


class MooncakeStore:
    def __init__(self, settings: Settings, folder: Path, budget: int | None) -> None:
        """With a `budget` in bytes, this store is the owner, which lends its memory and opens keys."""
        segment_bytes = 0 if budget is None else int(_SEGMENT_PER_BUDGET * budget) + _SEGMENT_EXTRA_BYTES
        self._client = MooncakeClient(settings, segment_bytes)
        self._keys = None if budget is None else OpenKeys(self._client)
        self._retrier, self._folder = Retrier(_OUTAGE_S), folder

    def open_key(self) -> str:
        assert self._keys, "only an owner has keys"
        return self._keys.open()

    def release(self, key: str) -> None:
        assert self._keys, "only an owner has keys"
        self._keys.release(key)

    def require_room(self, size: int) -> None:
        SharedMemoryStore(self._folder).require_room(size)

    def put(self, key: str, *parts: bytes | memoryview, label: bytes = b"") -> Blob:
        blob, signature = describe(key, parts, label), secrets.token_bytes(_SIGNATURE_BYTES)
        self._retrier.run(blob.size, lambda: self._write(blob, parts, signature))
        return blob

    def get(self, blob: Blob, label: bytes = b"") -> Buffer:
        return self._retrier.run(max(blob.size, 0), lambda: self._read(blob, label))

    def close(self) -> None:
        if self._keys:
            self._keys.close()
        self._client.close()

    def _write(self, blob: Blob, parts: Sequence[bytes | memoryview], signature: bytes) -> None:
        name = names.entry(blob.key)
        self._require_open(blob.key)
        try:
            self._client.write(name, [*parts, signature], names.segment_of(blob.key), pinned=False)
            self._require_open(blob.key)
            same_size = self._client.size(name) == blob.size + _SIGNATURE_BYTES
            if not same_size or self._client.read_part(name, blob.size, _SIGNATURE_BYTES) != signature:
                raise StageFailed(ALREADY_FILLED)
        except Absent:
            raise Unavailable("Mooncake dropped the entry while it was being written") from None

    def _require_open(self, key: str) -> None:
        owner_mark = names.owner_mark(names.segment_of(key))
        owner_is_marked, is_marked = self._client.exist(owner_mark, names.mark(key))
        if is_marked:
            return
        self._client.remove(names.entry(key))  # the owner may have cleaned up before it was written
        if owner_is_marked and not key.startswith(names.UNCONFIRMED):
            raise StageFailed("missing KV: the store has no such key", Reason.KV_LOST)
        # Either the mark is late after an outage of the master, or no request needs this entry any more.
        raise Unavailable("Mooncake has no open key of the coordinator's")

    def _read(self, blob: Blob, label: bytes) -> Buffer:
        name = names.entry(blob.key)
        try:
            check_size(blob, self._client.size(name) - _SIGNATURE_BYTES)
            data = self._client.read(name, blob.size + _SIGNATURE_BYTES)[: blob.size]
        except Absent:
            raise StageFailed("missing KV: the store has no such entry", Reason.KV_LOST) from None
        try:
            check_bytes(blob, [data.data], label)
        except StageFailed:
            # A broken copy can still write to reused space. Removing the entry gets the span computed again.
            self._client.remove(name)
            raise
        return data
