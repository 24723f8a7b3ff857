"""How every store ties a blob to its bytes. `label` is not stored, but the checksum covers it."""

from collections.abc import Iterable

import xxhash

from triton_omni.errors import StageFailed
from triton_omni.kv.ticket import Blob


def describe(key: str, parts: Iterable[bytes | memoryview], label: bytes) -> Blob:
    digest, size = xxhash.xxh3_128(label), 0
    for part in parts:
        digest.update(part)
        size += memoryview(part).nbytes
    return Blob(key, size, digest.hexdigest())


def check_size(blob: Blob, size: int) -> None:
    if size != blob.size:
        raise StageFailed(f"short KV: the store's entry has {size} bytes, its ticket {blob.size}")


def check_bytes(blob: Blob, parts: Iterable[memoryview], label: bytes) -> None:
    if describe(blob.key, parts, label) != blob:
        raise StageFailed("corrupt KV: the store's entry does not match its ticket's checksum")
