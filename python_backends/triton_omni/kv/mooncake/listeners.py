"""Mooncake's client listens on every address, and has no setting for that."""

import ipaddress
import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from triton_omni.settings.addresses import is_loopback

_log = logging.getLogger(__name__)


@contextmanager
def confined_to(host: str) -> Iterator[None]:
    """If peers are told a loopback `host`, only this machine may reach the ports that the block opens."""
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
