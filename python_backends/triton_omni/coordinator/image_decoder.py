"""Has `image_worker` read files, for all requests. A request waits for it no longer than its deadline."""

import math
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import msgspec
from PIL import Image

from triton_omni.api.errors import InvalidArgument, StageFailed
from triton_omni.api.images import LARGE_PIXELS, Size
from triton_omni.bagel.config import BagelConfig
from triton_omni.bagel.geometry import fit_for_vae
from triton_omni.coordinator import image_worker
from triton_omni.coordinator.image_worker import MESSAGE_BYTES, Done, Fit, Header
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.runtime.files import memory_file
from triton_omni.runtime.intake import ImageFile, check_limit
from triton_omni.runtime.jobs import Failure
from triton_omni.runtime.settings import Settings

_LONGEST_SIDE = 65_535  # resizing costs memory by the side, and not only by the area
_REMEMBERED_FILES = 4096
_SIZE_CLASSES = 6
_CHECK_S = 0.05
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # or it could not fork
    "MALLOC_ARENA_MAX": "1",  # or each of a decoder's threads would reserve 64 MB of the limit on memory
}
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {image_worker.__name__} import main; main()"


class ImageDecoder:
    """It remembers which files were sound, and their sizes when upright."""

    def __init__(self, config: BagelConfig, settings: Settings, remembers: bool) -> None:
        self.settings, self._config, self._most = settings, config, _REMEMBERED_FILES if remembers else 0
        # Two of the largest pictures at once, four of a quarter of that size, and so on.
        self._decodes = [threading.Semaphore(2 << size_class) for size_class in range(_SIZE_CLASSES)]
        self._lock = threading.Lock()  # over the next two
        self._sizes: dict[bytes, Size] = {}  # least recently used first
        self._worker: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def start(self) -> socket.socket:
        """Otherwise the first file waits for it."""
        with self._lock:
            if self._worker is None or self._worker[0].poll() is not None:
                self.close()
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                ours.settimeout(_CHECK_S)
                with theirs:
                    environment = {**os.environ, **_ENVIRONMENT}
                    command = [sys.executable, "-c", _PROGRAM, *sys.path]
                    self._worker = subprocess.Popen(command, stdin=theirs.fileno(), env=environment), ours
            return self._worker[1]

    def close(self) -> None:
        if self._worker:
            process, control = self._worker
            control.close()
            process.kill()
            process.wait()

    def known_size(self, file_digest: bytes) -> Size | None:
        with self._lock:
            if size := self._sizes.pop(file_digest, None):
                self._sizes[file_digest] = size
            return size

    def decode(
        self, context: RequestContext, file: ImageFile, file_digest: bytes
    ) -> tuple[Size, Image.Image]:
        """Return the upright size, and the image at the size from which its spans are made."""
        with ExitStack() as cleanup:
            shared = cleanup.enter_context(memory_file("image"))
            shared.write(file.data)
            connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            cleanup.enter_context(connection).settimeout(_CHECK_S)
            with theirs:
                self._hand_over(context, file.field, [theirs.fileno(), shared.fileno()])
            stored = _receive(context, connection, file.field, Header).size
            with self._room_for(context, file.field, stored):
                fit = Fit(*(fit_for_vae(size, self._config) for size in (stored, Size(*reversed(stored)))))
                with suppress(BrokenPipeError):  # its last message says why
                    connection.send(msgspec.msgpack.encode(fit))
                size = _receive(context, connection, file.field, Done).upright
            shared.seek(0)
            fitted = Image.frombytes("RGB", fit_for_vae(size, self._config), shared.read())
        with self._lock:
            self._sizes[file_digest] = size
            if len(self._sizes) > self._most:
                del self._sizes[next(iter(self._sizes))]
        return size, fitted

    def _hand_over(self, context: RequestContext, field: str, descriptors: list[int]) -> None:
        """The worker's queue takes a few hundred files."""
        while True:
            context.check(f"reading {field}")
            with suppress(TimeoutError):
                socket.send_fds(self.start(), [field.encode()], descriptors)
                return

    @contextmanager
    def _room_for(self, context: RequestContext, field: str, size: Size) -> Iterator[None]:
        pixels, sides = math.prod(size), f"{size.width}x{size.height}"
        check_limit(field, pixels, f"pixels ({sides})", self.settings, "max_image_pixels")
        if max(size) > _LONGEST_SIDE:
            raise InvalidArgument(f"{field} is {sides}: the limit for a side is {_LONGEST_SIDE} pixels")
        largest = min(self.settings.max_image_pixels, LARGE_PIXELS)  # none gets more memory than that
        size_class = int(math.log(largest / min(pixels, largest), 4))
        decodes = self._decodes[min(size_class, _SIZE_CLASSES - 1)]
        while not decodes.acquire(timeout=_CHECK_S):
            context.check(f"queue for reading {field}")
        try:
            yield
        finally:
            decodes.release()


def _receive(context: RequestContext, connection: socket.socket, field: str, expected: Any) -> Any:
    data = None
    while data is None:
        context.check(f"reading {field}")
        with suppress(TimeoutError):
            data = connection.recv(MESSAGE_BYTES)
    if not data:
        raise StageFailed(f"coordinator: the process that read {field} died")
    if isinstance(message := msgspec.msgpack.decode(data, type=expected | Failure), Failure):
        raise message.error
    return message
