"""Sends all requests' files to `image_worker`. A request waits for it no longer than its deadline."""

import logging
import math
import os
import select
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import Any, NamedTuple

import msgspec
import psutil
from PIL import Image

from triton_omni.api.conversation import ImagePart, MaskPart
from triton_omni.api.errors import InvalidArgument, StageFailed
from triton_omni.api.images import LARGE_PIXELS, Size
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.bagel.spec.geometry import fit_for_vae
from triton_omni.coordinator import image_worker
from triton_omni.coordinator.freeze_watch import FROZEN_S, FreezeWatch
from triton_omni.coordinator.image_worker import HEARTBEAT_S, MESSAGE_BYTES, Done, Fit, Forked, Header
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.jobs.intake import check_limit
from triton_omni.jobs.messages import Failure
from triton_omni.runtime.files import memory_file
from triton_omni.runtime.threads import spawn
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

_LONGEST_SIDE = 65_535  # resizing costs memory by the side, and not only by the area
_REMEMBERED_FILES = 4096
_SIZE_CLASSES = 6
_CHECK_S, _EXIT_S = 0.05, 1
_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",  # a process with threads cannot fork safely
    "MALLOC_ARENA_MAX": "1",  # or each of a decoder's threads would reserve 64 MB of the limit on memory
}
_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; from {image_worker.__name__} import main; main()"


class _Worker(NamedTuple):
    process: "subprocess.Popen[bytes]"
    control: socket.socket
    froze: threading.Event


class ImageDecoder:
    """It remembers which files were sound, and their sizes when upright."""

    def __init__(self, config: BagelConfig, settings: Settings, remembers: bool) -> None:
        self.settings, self._config, self._most = settings, config, _REMEMBERED_FILES if remembers else 0
        # Smaller pictures are read more at a time: a quarter of the pixels doubles their number.
        self._decodes = [threading.Semaphore(2 << size_class) for size_class in range(_SIZE_CLASSES)]
        self._lock = threading.RLock()  # guards the next two
        self._sizes: dict[bytes, Size] = {}  # least recently used first
        self._worker: _Worker | None = None

    def start(self) -> _Worker:
        """Start the worker now, so that the first file need not wait for it."""
        with self._lock:
            if self._worker is None or self._worker.process.poll() is not None:
                self.close()
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                ours.settimeout(_CHECK_S)
                with theirs:
                    environment = {**os.environ, **_ENVIRONMENT}
                    command = [sys.executable, "-c", _PROGRAM, *sys.path]
                    process = subprocess.Popen(command, stdin=theirs.fileno(), env=environment)
                worker = _Worker(process, ours, threading.Event())
                spawn("image-worker-watch", self._replace_if_frozen, worker, FreezeWatch(process.pid))
                self._worker = worker
            return self._worker

    def close(self) -> None:
        with self._lock:
            if worker := self._worker:
                self._worker = None
                worker.process.kill()
                with suppress(subprocess.TimeoutExpired):  # not even SIGKILL ends some waits in the kernel
                    worker.process.wait(_EXIT_S)
                worker.control.close()

    def _replace_if_frozen(self, worker: _Worker, watch: FreezeWatch) -> None:
        """Files that are being read are not affected. Those that still wait fail, as their sockets close."""
        try:
            heartbeats = select.poll()
            heartbeats.register(worker.control, select.POLLIN)
            while not watch.is_frozen():
                if heartbeats.poll(1000 * HEARTBEAT_S):
                    if not worker.control.recv(1):
                        return
                    watch.reset()
        except (OSError, ValueError):  # it has died, or been closed
            return
        with self._lock:
            if self._worker is worker:
                _log.error("the image worker has been frozen for %g s, and is replaced", FROZEN_S)
                worker.froze.set()
                self.close()
                with suppress(OSError, RuntimeError):  # the next file tries again
                    self.start()

    def known_size(self, file_digest: bytes) -> Size | None:
        with self._lock:
            if size := self._sizes.pop(file_digest, None):
                self._sizes[file_digest] = size
            return size

    def decode(
        self, context: RequestContext, file: ImagePart, file_digest: bytes
    ) -> tuple[Size, Image.Image]:
        """Return the upright size, and the image at the size from which its spans are made."""
        size, fitted = self.read(context, file)
        with self._lock:
            self._sizes[file_digest] = size
            if len(self._sizes) > self._most:
                del self._sizes[next(iter(self._sizes))]
        return size, fitted

    def read(
        self, context: RequestContext, file: ImagePart | MaskPart, wanted: Size | None = None
    ) -> tuple[Size, Image.Image]:
        """Return the upright size, and a picture's RGB or a mask's alpha, at `wanted` or the VAE's size."""

        def fitted(upright: Size) -> Size:
            return wanted or fit_for_vae(upright, self._config)

        is_mask = isinstance(file, MaskPart)
        with ExitStack() as cleanup:
            shared = cleanup.enter_context(memory_file("image"))
            shared.write(file.data)
            connection, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            cleanup.enter_context(connection).settimeout(_CHECK_S)
            with theirs:
                worker = self._hand_over(context, file.field, [theirs.fileno(), shared.fileno()])
            reader = cleanup.enter_context(closing(_Reader(context, connection, file.field, worker)))
            header = reader.receive(Header)
            with self._room_for(reader, file.field, header.stored, wanted or header.stored):
                fit = Fit(fitted(header.shown), fitted(Size(*reversed(header.shown))), is_mask)
                with suppress(ConnectionError):  # its last message says why
                    connection.send(msgspec.msgpack.encode(fit))
                size = reader.receive(Done).upright
            shared.seek(0)
            return size, Image.frombytes("L" if is_mask else "RGB", fitted(size), shared.read())

    def _hand_over(self, context: RequestContext, field: str, descriptors: list[int]) -> _Worker:
        """Queue a file for the worker, and wait if its queue, which holds a few hundred, is full."""
        while True:
            context.check(f"reading {field}")
            worker = self.start()
            try:
                socket.send_fds(worker.control, [field.encode()], descriptors)
                return worker
            except OSError as error:
                if self._worker is worker and not isinstance(error, TimeoutError | ConnectionError):
                    raise

    @contextmanager
    def _room_for(self, reader: "_Reader", field: str, size: Size, wanted: Size) -> Iterator[None]:
        pixels, sides = math.prod(size), f"{size.width}x{size.height}"
        check_limit(field, pixels, f"pixels ({sides})", self.settings, "max_image_pixels")
        if max(size) > _LONGEST_SIDE:
            raise InvalidArgument(f"{field} is {sides}: the limit for a side is {_LONGEST_SIDE} pixels")
        largest = min(self.settings.max_image_pixels, LARGE_PIXELS)  # none gets more memory than that
        size_class = int(math.log(largest / min(max(pixels, math.prod(wanted)), largest), 4))
        decodes = self._decodes[min(size_class, _SIZE_CLASSES - 1)]
        while not decodes.acquire(timeout=_CHECK_S):
            reader.check_in_queue()
        try:
            yield
        finally:
            decodes.release()


class _Reader:
    """The process that reads one file."""

    def __init__(
        self, context: RequestContext, connection: socket.socket, field: str, worker: _Worker
    ) -> None:
        self._context, self._connection, self._field, self._worker = context, connection, field, worker
        self._watch: FreezeWatch | None = None  # once the worker has said which process it is

    def receive(self, expected: Any) -> Any:
        while True:
            self._context.check(f"reading {self._field}")
            if (message := self._next_message(expected)) is not None:
                return message
            self._check_not_frozen(may_sleep=False)

    def check_in_queue(self) -> None:
        self._context.check(f"queue for reading {self._field}")
        self._check_not_frozen(may_sleep=True)

    def close(self) -> None:
        """Kill a frozen reader, which would never notice that its socket has closed."""
        if self._watch:
            with suppress(psutil.NoSuchProcess):
                self._watch.process.kill()

    def _next_message(self, expected: Any) -> Any:
        try:
            data = self._connection.recv(MESSAGE_BYTES)
        except TimeoutError:
            return None
        except ConnectionResetError:  # it ended with `Fit` unread, and its last message may follow
            return None
        if not data:
            raise self._lost("froze" if self._worker.froze.is_set() and not self._watch else "died")
        message = msgspec.msgpack.decode(data, type=expected | Forked | Failure)
        if isinstance(message, Failure):
            raise message.error
        if not isinstance(message, Forked):
            return message
        with suppress(psutil.NoSuchProcess):
            self._watch = FreezeWatch(message.pid)
        return None

    def _check_not_frozen(self, *, may_sleep: bool) -> None:
        if self._watch.is_frozen(may_sleep=may_sleep) if self._watch else self._worker.froze.is_set():
            raise self._lost("froze")

    def _lost(self, how: str) -> StageFailed:
        return StageFailed(f"coordinator: the process that read {self._field} {how}")
