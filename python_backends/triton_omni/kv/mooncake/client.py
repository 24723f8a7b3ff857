"""Wraps Mooncake's binding, so that it raises exceptions and takes arrays instead of pointers."""

import ipaddress
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

import numpy as np
import psutil
from numpy.typing import NDArray

from triton_omni.api.errors import SetupError, StageFailed
from triton_omni.settings import Settings, split_address
from triton_omni.settings.addresses import is_loopback

Buffer = NDArray[np.uint8]

_RDMA_DEVICES = Path("/dev/infiniband")
_SILENCE_S = 3
# Mooncake reads these once. By default it waits 30 s on a dead link, and spins on a core while it does.
_ENVIRONMENT = {
    "MC_RPC_TIMEOUT_MS": 1000 * _SILENCE_S,
    "MC_RPC_CONNECT_TIMEOUT_MS": 1000,
    "MC_HANDSHAKE_CONNECT_TIMEOUT": _SILENCE_S,
    "MC_TCP_STATUS_TIMEOUT_SEC": _SILENCE_S,
    "MC_TCP_PROGRESS_TIMEOUT_SEC": _SILENCE_S,
    "MC_STORE_CLIENT_SETUP_RETRIES": 2,
    "MC_LOG_LEVEL": "ERROR",
    "GLOG_minloglevel": 2,
}

_NOT_FOUND, _LEASE_EXPIRED = -704, -707
_REASONS = {
    -200: "Mooncake has no room; check that the coordinator reaches the master, or raise --kv-store-bytes",
    -703: "an earlier copy into Mooncake has not ended",
    -800: "a copy through Mooncake broke off; check --mooncake-host and the network",
    -900: "Mooncake's master cannot be reached",
    -901: "Mooncake's master does not answer",
}

# After 60 s Mooncake returns from a copy without stopping it, so that copy's memory can never be reused.
_ABANDONED_AFTER_S = 59
_abandoned: list[Sequence[Buffer]] = []
_log = logging.getLogger(__name__)


class Absent(Exception):
    """The master answered that it has no such object."""


class Unavailable(Exception):
    """A failure that may be temporary. The message gives the reason."""


class MooncakeClient:
    """One connection, which reconnects to a restarted master. Only `__init__` and `close` hold the GIL."""

    def __init__(self, settings: Settings, segment_bytes: int) -> None:
        """Lend Mooncake `segment_bytes` of this process's memory, which may be none."""
        assert settings.mooncake_master
        self._library = _import_library()
        if settings.mooncake_protocol == "rdma":
            if not any(_RDMA_DEVICES.glob("uverbs*")):
                raise SetupError(f"mooncake_protocol is rdma, but {_RDMA_DEVICES} has no device; use tcp")
            os.environ["MC_FORCE_HCA"] = "1"  # without an adapter, it would silently fall back to TCP
        master, devices = settings.mooncake_master, settings.mooncake_devices
        own_address = _address_towards(master)
        host, protocol = settings.mooncake_host or own_address, settings.mooncake_protocol
        self._native = self._library.MooncakeDistributedStore()
        self._idle, self._calls, self._closed = threading.Condition(), 0, False
        no_staging = 0
        with confined_to(host):
            code = self._native.setup(
                host, "P2PHANDSHAKE", segment_bytes, no_staging, protocol, devices, master
            )
        if code:
            self._native.close()
            raise SetupError(
                f"Mooncake did not start on {host} over {protocol} (its error {code}); check that "
                f"{master} is a master of this version, and the other --mooncake flags"
            )
        self.segment: str = self._native.get_hostname()

    def exist(self, *names: str) -> list[bool]:
        with self._call():
            return [bool(_checked(code)) for code in self._native.batch_is_exist(names)]

    def size(self, name: str) -> int:
        with self._call():
            return _checked(self._native.get_size(name))

    def write(self, name: str, parts: Sequence[bytes | memoryview], segment: str, *, pinned: bool) -> None:
        """Write an object. If `name` exists, even half written, Mooncake keeps it and reports success."""
        placement = self._library.ReplicateConfig()
        placement.preferred_segment, placement.with_hard_pin = segment, pinned
        arrays = [array for part in parts if (array := np.frombuffer(part, np.uint8)).size]
        with self._call(), self._registered(arrays) as buffers:
            addresses, sizes = [each.ctypes.data for each in buffers], [each.size for each in buffers]
            _checked(self._native.batch_put_from_multi_buffers([name], [addresses], [sizes], placement)[0])

    def read(self, name: str, size: int) -> Buffer:
        """Read into new memory, so that an abandoned read cannot overwrite anything that is in use."""
        with self._call(), self._registered([np.empty(size, np.uint8)]) as (data,):
            _checked_read(self._native.get_into(name, data.ctypes.data, size))
            return data

    def read_part(self, name: str, offset: int, size: int) -> bytes:
        with self._call(), self._registered([np.empty(size, np.uint8)]) as (data,):
            codes = self._native.get_into_ranges(
                [data.ctypes.data], [[name]], [[[0]]], [[[offset]]], [[[size]]]
            )
            _checked_read(codes[0][0][0])
            return data.tobytes()

    def remove(self, *names: str) -> list[bool]:
        """Return which are gone. One that is still being written cannot be removed."""
        with self._call():
            return [code in (0, _NOT_FOUND) for code in self._native.batch_remove(names, force=True)]

    def close(self) -> None:
        with self._idle:
            self._closed = True
            idle = self._idle.wait_for(lambda: not self._calls, 3 * _SILENCE_S)
        if idle:  # closing frees memory that a running call uses
            self._native.close()

    @contextmanager
    def _call(self) -> Iterator[None]:
        with self._idle:
            if self._closed:
                raise StageFailed("the KV store has been closed")
            self._calls += 1
        try:
            yield
        finally:
            with self._idle:
                self._calls -= 1
                self._idle.notify_all()

    @contextmanager
    def _registered(self, arrays: Sequence[Buffer]) -> Iterator[Sequence[Buffer]]:
        """Register the memory, as RDMA and partial reads need."""
        started, registered = time.monotonic(), []
        with ExitStack() as registrations:
            for array in arrays:
                if self._native.register_buffer(array.ctypes.data, array.size):
                    array = array.copy()  # another call has registered it, which is allowed only once
                    _checked(self._native.register_buffer(array.ctypes.data, array.size))
                registrations.callback(self._native.unregister_buffer, array.ctypes.data)
                registered.append(array)
            try:
                yield registered
            except Unavailable:
                if time.monotonic() - started >= _ABANDONED_AFTER_S:
                    _abandoned.append(registered)
                raise


def _checked(code: int) -> int:
    if code == _NOT_FOUND:
        raise Absent
    if code < 0:
        raise Unavailable(_REASONS.get(code, f"Mooncake's error {code}"))
    return code


def _checked_read(code: int) -> None:
    # A copy that outlasts the master's lease, 10 s by default, is complete. Our checks tell if it is intact.
    if code != _LEASE_EXPIRED:
        _checked(code)


def _import_library() -> ModuleType:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, str(value))
    try:
        import mooncake.store
    except ModuleNotFoundError:
        raise SetupError("kv_store mooncake needs an extra: pip install 'triton-omni[mooncake]'") from None
    except ImportError as error:
        raise SetupError(
            f"Mooncake does not load ({error}); on Debian or Ubuntu, install libibverbs1 libcurl4 libnuma1"
        ) from None
    library: ModuleType = mooncake.store
    return library


def _address_towards(master: str) -> str:
    """Return our address on the route to `master`. Mooncake would notice its absence slowly, with the GIL."""
    try:
        with socket.create_connection(split_address(master), _SILENCE_S) as connection:
            return str(connection.getsockname()[0])
    except OSError as error:
        raise SetupError(
            f"no Mooncake master answers at {master} ({error.strerror or error}); "
            "start mooncake_master, or correct --mooncake-master"
        ) from None


@contextmanager
def confined_to(host: str) -> Iterator[None]:
    """If `host` is a loopback address, bind the ports that the block opens to the loopback device.

    Mooncake's client listens on every address, and has no setting to change that.
    """
    if not is_loopback(host):
        yield
        return
    before = _open_listeners()
    yield
    for descriptor in _open_listeners() - before:
        with socket.socket(fileno=os.dup(descriptor)) as listener:
            try:
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            except OSError as error:  # before Linux 5.7, it takes CAP_NET_RAW
                port = listener.getsockname()[1]
                _log.warning("Mooncake's port %d stays open to other hosts: %s", port, error.strerror)


def _open_listeners() -> set[int]:
    return {
        each.fd
        for each in psutil.Process().net_connections("tcp")
        if each.status == psutil.CONN_LISTEN and ipaddress.ip_address(each.laddr[0]).is_unspecified
    }
