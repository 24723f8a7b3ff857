"""How every store ties a blob to its bytes. `label` is not stored, but the checksum covers it."""

from collections.abc import Sequence

import xxhash

from triton_omni.errors import StageFailed
from triton_omni.kv.ticket import Blob


def describe(key: str, parts: Sequence[bytes | memoryview], label: bytes) -> Blob:
    digest = xxhash.xxh3_128(label)
    for part in parts:
        digest.update(part)
    return Blob(key, sum(memoryview(part).nbytes for part in parts), digest.hexdigest())


def check_size(blob: Blob, size: int) -> None:
    if size != blob.size:
        raise StageFailed(f"short KV: the store's entry has {size} bytes, its ticket {blob.size}")


def check_bytes(blob: Blob, data: memoryview, label: bytes) -> None:
    if describe(blob.key, [data], label) != blob:
        raise StageFailed("corrupt KV: the store's entry does not match its ticket's checksum")
