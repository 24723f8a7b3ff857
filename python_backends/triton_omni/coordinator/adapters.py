"""Which adapter each name stands for, and how long an earlier version lives.

A swap changes only this registry. Every job names its adapter's digest, and a stage that lacks it reads it
from the store. So no replica can miss a swap, whenever it starts.
"""

import mmap
import os
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from triton_omni.api.adapters import UPLOADS_ARE_OFF
from triton_omni.api.errors import InvalidArgument, Overloaded, SetupError, StageFailed, quote
from triton_omni.api.request import Request
from triton_omni.jobs.adapter_index import Entry, Index, loaded_names, read_index, write_index
from triton_omni.jobs.messages import CheckedUpload, Upload
from triton_omni.jobs.ticket import Blob
from triton_omni.kv.store import Store

_MOST_NAMES = 256  # each version that has been used holds a descriptor
_NAMES_SHOWN = 16


@dataclass(eq=False)
class _Version:
    size: int = 0
    file: mmap.mmap | None = None  # an upload's, which can still be read once a swap has deleted it
    blob: Blob | None = None  # from the first request on
    holders: set[str] = field(default_factory=set)
    publishing: threading.Lock = field(default_factory=threading.Lock)


class AdapterRegistry:
    def __init__(
        self,
        at_start: Mapping[str, str],
        folder: Path,
        room: int | None,
        store: Store,
        on_retired: Callable[[str], None],
    ) -> None:
        """`at_start` has the digests of `--lora` by name. Uploads are kept in `folder`, up to `room` bytes.

        `on_retired` is given a digest once no name stands for it and no request holds it.
        """
        self._at_start, self._folder, self._room = at_start, folder, room
        self._store, self._on_retired = store, on_retired
        self._lock = threading.Lock()
        self._index: Index = {}
        self._versions: dict[str, _Version] = {}  # by digest, of those that a request has picked

    def digests(self) -> dict[str, str]:
        with self._lock:
            self._read_index()
            return self._digests()

    def change(self, name: str, upload: CheckedUpload | None) -> None:
        """Load, replace or, without an `upload`, unload. If this raises, nothing has changed."""
        if not self._room:
            raise InvalidArgument(UPLOADS_ARE_OFF)
        with self._lock:
            self._read_index()
            index = {**self._index, name: Entry(upload.digest, upload.size) if upload else None}
            if upload:
                self._check_room(index, self._room)
                self._store.require_room(upload.size)  # for its blob
            else:
                self._require(name, "the adapter's name")
                if name not in self._at_start:
                    del index[name]
            try:
                if upload:
                    Path(os.fsdecode(upload.path)).replace(self._path(upload.digest))
                write_index(self._folder, index)
                self._index = index
            except (OSError, SetupError) as error:
                raise StageFailed(f"coordinator: cannot keep the adapter ({error})") from None
            finally:
                listed = {self._path(entry.digest) for entry in self._index.values() if entry}
                for path in set(self._folder.glob(self._path("*").name)) - listed:
                    path.unlink(missing_ok=True)
            self._retire()

    def hold(self, request: Request, holders: Iterable[str]) -> str:
        """Return the digest of the request's adapter, or nothing. It lives until all `holders` release it."""
        if not request.lora:
            if request.lora_scale != 1:
                raise InvalidArgument(f"lora_scale is {request.lora_scale}: it needs lora, an adapter's name")
            return ""
        with self._lock:
            self._read_index()
            digest = self._require(request.lora, "lora")
            if request.draws:
                version = self._versions.setdefault(digest, _Version())
                if (entry := self._index.get(request.lora)) and version.file is None:
                    version.file, version.size = self._open(digest), entry.size
                version.holders.update(holders)
            return digest

    def release(self, holder: str, digest: str) -> None:
        with self._lock:
            if version := self._versions.get(digest):
                version.holders.discard(holder)
                self._retire()

    def publish(self, name: str, digest: str) -> Upload | None:
        """Put a held adapter into the store, unless it is there or the stages loaded it at start."""
        version = self._versions[digest]
        if version.file is None or digest in self._at_start.values():
            return None
        with version.publishing:
            if version.blob is None:
                key = self._store.open_key()
                try:
                    version.blob = self._store.put(key, memoryview(version.file))
                except BaseException:
                    self._store.release(key)
                    raise
            return Upload(name, version.blob, version.size)

    def withdraw(self, digest: str, lost: Blob) -> None:
        """Have the next `publish` put a held adapter again, as the store has lost it."""
        with (version := self._versions[digest]).publishing:
            if version.blob == lost:
                self._store.release(lost.key)
                version.blob = None

    def close(self) -> None:
        for version in self._versions.values():
            if version.blob:
                self._store.release(version.blob.key)
        self._versions.clear()

    # Under the lock

    def _read_index(self) -> None:
        """The file decides, because during a reload two coordinators run, and either may take a swap."""
        if self._room and (index := read_index(self._folder)) != self._index:
            self._index = index
            self._retire()

    def _digests(self) -> dict[str, str]:
        return {
            name: entry.digest if (entry := self._index.get(name)) else self._at_start[name]
            for name in loaded_names(self._at_start, self._index)
        }

    def _require(self, name: str, what: str) -> str:
        if digest := (digests := self._digests()).get(name):
            return digest
        none = "no adapters" if self._room else "no adapters; start it with --lora NAME=PATH"
        known = ", ".join([*digests][:_NAMES_SHOWN]) + ", and more" * (len(digests) > _NAMES_SHOWN)
        raise InvalidArgument(f"{what} is {quote(name)}: this server has {known or none}")

    def _check_room(self, index: Index, room: int) -> None:
        listed = {entry.digest: entry.size for entry in index.values() if entry}
        held = {digest: version.size for digest, version in self._versions.items() if version.holders}
        limit = f"the limit, max_adapter_bytes, is {int(room)}"
        if sum(map(bool, index.values())) > _MOST_NAMES:
            raise InvalidArgument(
                f"{_MOST_NAMES} adapters have been uploaded, which is the limit; unload one"
            )
        if (size := sum(listed.values())) > room:
            raise InvalidArgument(
                f"the uploaded adapters would have {size} bytes in all: {limit}; unload one"
            )
        if (size := sum((held | listed).values())) > room:
            advice = "to replace an adapter that is in steady use, give it room for two versions"
            raise Overloaded(
                f"with the versions that requests still use, adapters need {size} bytes: {limit}; {advice}"
            )

    def _open(self, digest: str) -> mmap.mmap:
        try:
            with self._path(digest).open("rb") as file:
                return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise StageFailed(f"coordinator: cannot read the uploaded adapter: {error.strerror}") from None

    def _retire(self) -> None:
        for digest in self._versions.keys() - self._digests().values():
            if not self._versions[digest].holders:
                if blob := self._versions.pop(digest).blob:
                    self._store.release(blob.key)
                self._on_retired(digest)

    def _path(self, digest: str) -> Path:
        return self._folder / f"adapter-{digest}"
