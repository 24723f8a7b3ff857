"""The replicas of one stage, kept in step with what their URLs resolve to."""

import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from triton_omni.serving.cluster.link import Link
from triton_omni.serving.cluster.vetting import Line

_RESOLVE_S = 2


class Roster:
    def __init__(
        self, fixed: Mapping[str, str], urls: Sequence[str], link: Callable[[str, str], Link]
    ) -> None:
        """`fixed` gives addresses by name. `link` takes a name and an address."""
        self._fixed, self._link = fixed, link
        self._resolved: dict[str, list[str]] = {url: [] for url in urls}
        self._links: dict[str, Link] = {}  # replaced and never changed, so that any thread may read it
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._follow_urls, name="roster", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def links(self) -> Mapping[str, Link]:
        return self._links

    def any_line(self) -> Line | None:
        return next(filter(None, (link.line for link in self._links.values())), None)

    def close(self) -> None:
        self._closed.set()
        for link in self._links.values():
            link.close()
        for link in self._links.values():
            link.join()

    def _follow_urls(self) -> None:
        self._enrol()  # a slow name server must not hold up this host's own replicas
        while not self._closed.is_set():
            for url in self._resolved:
                # A name server's failure is no reason to drop replicas. One that has died is left out anyway.
                with suppress(OSError, UnicodeError):
                    self._resolved[url] = _addresses_of(url)
            self._enrol()
            self._closed.wait(_RESOLVE_S)

    def _enrol(self) -> None:
        found = {address: address for addresses in self._resolved.values() for address in addresses}
        wanted = {**self._fixed, **found}
        links = {name: link for name, link in self._links.items() if not link.has_ended}
        for name, link in links.items():
            link.listed = name in wanted
        if not self._closed.is_set():
            links |= {name: self._link(name, wanted[name]) for name in wanted if name not in links}
        self._links = links


def _addresses_of(url: str) -> list[str]:
    """IPv4's if there are any, or a server with both kinds would count twice."""
    host, _, port = url.rpartition(":")
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        if error.errno in (socket.EAI_NONAME, socket.EAI_NODATA):  # an answer: the last address has left
            return []
        raise
    addresses = sorted({str(entry[4][0]) for entry in found})
    plain = [f"{address}:{port}" for address in addresses if ":" not in address]
    return plain or [f"[{address}]:{port}" for address in addresses]
