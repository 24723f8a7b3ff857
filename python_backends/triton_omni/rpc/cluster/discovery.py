"""The replicas of one stage, kept in step with what their URLs resolve to."""

import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from triton_omni.rpc.cluster.connection import ReplicaConnection
from triton_omni.rpc.cluster.handshake import StageCaller
from triton_omni.runtime.threads import spawn
from triton_omni.settings import split_address

_RESOLVE_S = 2


class ReplicaDiscovery:
    def __init__(
        self, fixed: Mapping[str, str], urls: Sequence[str], connect: Callable[[str, str], ReplicaConnection]
    ) -> None:
        """`fixed` gives addresses by name. `connect` takes a name and an address."""
        self._fixed, self._connect = fixed, connect
        self._resolved: dict[str, list[str]] = {url: [] for url in urls}
        # This dictionary is replaced and never mutated, so that any thread may read it.
        self._connections: dict[str, ReplicaConnection] = {}
        self._closed = threading.Event()

    def start(self) -> None:
        spawn("discovery", self._follow_urls)

    def connections(self) -> Mapping[str, ReplicaConnection]:
        return self._connections

    def any_caller(self) -> StageCaller | None:
        return next(filter(None, (connection.caller for connection in self._connections.values())), None)

    def close(self) -> None:
        self._closed.set()
        for connection in self._connections.values():
            connection.close()
        for connection in self._connections.values():
            connection.join()

    def _follow_urls(self) -> None:
        self._update_connections()  # a slow name server must not hold up this host's own replicas
        while not self._closed.is_set():
            for url in self._resolved:
                # A name server's failure is no reason to drop replicas. One that has died is left out anyway.
                with suppress(OSError, UnicodeError):
                    self._resolved[url] = _addresses_of(url)
            self._update_connections()
            self._closed.wait(_RESOLVE_S)

    def _update_connections(self) -> None:
        found = {address: address for addresses in self._resolved.values() for address in addresses}
        wanted = {**self._fixed, **found}
        alive = {name: each for name, each in self._connections.items() if not each.has_ended}
        for name, connection in alive.items():
            connection.listed = name in wanted
        if not self._closed.is_set():
            alive |= {name: self._connect(name, wanted[name]) for name in wanted if name not in alive}
        self._connections = alive


def _addresses_of(url: str) -> list[str]:
    """Return only the IPv4 addresses if there are any, so that a dual-stack server counts once."""
    host, port = split_address(url)
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):  # the name has no address any more
            return []
        raise
    addresses = sorted({str(entry[4][0]) for entry in found})
    plain = [f"{address}:{port}" for address in addresses if ":" not in address]
    return plain or [f"[{address}]:{port}" for address in addresses]
