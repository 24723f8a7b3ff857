"""Reads each image file in a process of its own, so that whatever is in it costs bounded time and memory.

This program waits for a socket and a file in memory, forks, and says `Forked`. The child says `Header`, waits
for `Fit`, puts the pixels in the file's place, and says `Done`. It ends when the socket is closed.
"""

import ctypes
import os
import resource
import select
import signal
import socket
import threading
import time
from contextlib import suppress

import msgspec
import psutil
from PIL import AvifImagePlugin, Image

from triton_omni.api import images
from triton_omni.api.errors import InvalidArgument, RequestError
from triton_omni.api.images import Size, masks
from triton_omni.jobs.messages import Failure, Message

MESSAGE_BYTES = 4096
HEARTBEAT_S = 0.5

_HEADER_S, _PIXELS_A_SECOND = 2.0, 2_000_000  # of processor time; ordinary files need under a tenth
_URGENT_S = 0.3  # after this long, a reader lowers its priority below the stages'
_SPARE_BYTES, _BYTES_A_PIXEL = 192 << 20, 32  # a turned, transparent WebP needs the most
_BYTES_A_FITTED_PIXEL = 12
_STACK_BYTES = 2 << 20
_WEBP_CANVASES = 8 << 28  # reserved for the header's size, and not touched before that has been checked


class Forked(Message, frozen=True):
    pid: int


class Header(Message, frozen=True):
    stored: Size
    shown: Size  # after any crop, and before any EXIF rotation


class Fit(Message, frozen=True):
    as_stored: Size
    if_turned: Size
    is_mask: bool = False  # its alpha is wanted, in place of RGB


class Done(Message, frozen=True):
    upright: Size


class _Child:
    def __init__(self, connection: socket.socket, file: int, field: str) -> None:
        self._connection, self._file, self._field = connection, file, field
        self._allowed_s = 0.0
        self._allow_seconds(_HEADER_S)

    def run(self) -> None:
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            self._read()
        except MemoryError:
            self._refuse(InvalidArgument(f"{self._field} needs more memory than a picture of its size may"))
        except RequestError as error:
            self._refuse(error)

    def _read(self) -> None:
        data = os.pread(self._file, os.fstat(self._file).st_size, 0)
        _allow_bytes(4 * len(data) + _WEBP_CANVASES * data.startswith(b"RIFF"))
        image = images.open_header(data, self._field)
        stored, shown = Size(*image.size), images.shown_size(image, self._field)
        self._send(Header(stored, shown))
        fit = msgspec.msgpack.decode(self._connection.recv(MESSAGE_BYTES), type=Fit)
        pixels = min(stored.width * stored.height, images.LARGE_PIXELS)
        self._allow_seconds(pixels / _PIXELS_A_SECOND)
        fitted_bytes = _BYTES_A_FITTED_PIXEL * fit.as_stored.width * fit.as_stored.height
        _allow_bytes(4 * len(data) + _BYTES_A_PIXEL * pixels + fitted_bytes)
        if fit.is_mask:
            upright, resize = masks.decode(image, data, self._field), masks.to_alpha
        else:
            images.draft(image, max(fit.as_stored))
            upright, resize = images.decode(image, self._field, max(fit.as_stored)), images.resize
        turned = images.was_turned(image)
        fitted = resize(upright, fit.if_turned if turned else fit.as_stored)
        os.ftruncate(self._file, os.pwrite(self._file, fitted.tobytes(), 0))
        self._send(Done(Size(*reversed(shown)) if turned else shown))

    def _allow_seconds(self, more: float) -> None:
        self._allowed_s += more
        # A decoder that keeps the interpreter's lock stops `_watch`. Then the kernel ends the process.
        signal.setitimer(signal.ITIMER_PROF, max(self._allowed_s - time.process_time(), 0) + 1)

    def _watch(self) -> None:
        hangup = select.poll()
        hangup.register(self._connection, select.POLLHUP)
        while not hangup.poll(50):
            if time.process_time() > self._allowed_s:
                limit = f"the limit for it is {self._allowed_s:.3g} s"
                self._refuse(InvalidArgument(f"{self._field} is too slow to read: {limit}"))
                break
            if time.process_time() > _URGENT_S:
                with suppress(PermissionError):  # it is lower already
                    os.setpriority(os.PRIO_PROCESS, os.getpid(), 10)
        os._exit(1)

    def _refuse(self, error: RequestError) -> None:
        self._send(Failure.of(error))

    def _send(self, message: Message) -> None:
        with suppress(OSError):  # the request has ended
            self._connection.send(msgspec.msgpack.encode(message))


def _allow_bytes(more: int) -> None:
    limit = psutil.Process().memory_info().vms + more + _SPARE_BYTES
    hard = resource.getrlimit(resource.RLIMIT_AS)[1]
    with suppress(ValueError):  # the host's own limit is lower
        resource.setrlimit(resource.RLIMIT_AS, (limit, hard))


def _prepare_decoders() -> None:
    """Threads' stacks count against the limit on memory, so there are few, and small ones."""
    import pillow_heif  # here, as the coordinator imports this module too

    # A library's thread would take `ulimit -s`, which is over a gigabyte under Triton.
    libc, attributes = ctypes.CDLL(None), (ctypes.c_long * 16)()
    libc.pthread_attr_init(attributes)
    libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
    libc.pthread_setattr_default_np(attributes)
    Image.init()
    Image.MAX_IMAGE_PIXELS = 1 << 28  # Pillow's own is below a phone's largest photo
    AvifImagePlugin.DEFAULT_MAX_THREADS = 1
    pillow_heif.register_heif_opener(decode_threads=0, thumbnails=False, depth_images=False, aux_images=False)


def main() -> None:
    """Take files from standard input, which is a socket, and send heartbeats on it until it closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal's Ctrl-C is for the coordinator's process
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so children leave no zombies
    _prepare_decoders()
    control = socket.socket(fileno=0)
    control.settimeout(HEARTBEAT_S)
    while True:
        with suppress(OSError):  # nobody is listening
            control.send(b".")
        try:
            field, descriptors, *_ = socket.recv_fds(control, MESSAGE_BYTES, 2)
        except TimeoutError:
            continue
        except ConnectionResetError:  # closed with a heartbeat unread
            return
        if not field:
            return
        with suppress(OSError):  # without a child, the request finds its socket closed
            if not (pid := os.fork()):
                try:
                    control.close()
                    _Child(socket.socket(fileno=descriptors[0]), descriptors[1], field.decode()).run()
                finally:
                    os._exit(0)
            os.write(descriptors[0], msgspec.msgpack.encode(Forked(pid)))
        for descriptor in descriptors:
            os.close(descriptor)
