"""Test hosts: each a network namespace with its own /dev/shm, joined by a bridge in yet another namespace.

    with Network() as network:
        master, front = Master(network.host("master")), network.host("front")
        front.run("ip", "address")

The namespaces have no names and the machine's own gets no link, so any number of runs can coexist.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.support.server import wait_until

_CLONE_NEWNET = 0x40000000

# Keeps a namespace until its input ends, as it does however pytest dies. Then it ends whatever ran inside.
_KEEPER = """
ip link set lo up && mount -t tmpfs -o "size=$1" tmpfs /dev/shm && echo ready || exit 1
read -r _
for _ in 1 2 3; do
    for process in /proc/[0-9]*; do
        [ "$process" != /proc/$$ ] && [ "$process/ns/net" -ef /proc/$$/ns/net ] && kill -9 "${process#/proc/}"
    done
done 2>/dev/null
"""


def require_cluster():
    """Skip the calling test or fixture where hosts or Mooncake cannot be had. In CI, fail it."""
    if reason := _obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@cache
def _obstacle():
    if missing := [tool for tool in ("ip", "nsenter", "unshare") if not shutil.which(tool)]:
        return f"test hosts need {', '.join(missing)}"
    if subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True).returncode:
        return "test hosts need the right to make namespaces; run as root"
    return None if find_spec("mooncake") else "the mooncake extra is not installed"


class _Namespace:
    def __init__(self, shm_size):
        self._processes = []
        self._keeper = subprocess.Popen(
            ["unshare", "--net", "--mount", "bash", "-c", _KEEPER, "keeper", shm_size],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C must not end it before it has cleaned up
        )
        assert self._keeper.stdout.readline() == b"ready\n", "could not make a namespace"
        self.pid = self._keeper.pid

    @property
    def wrapper(self):
        """Put before a command to run it here. It execs, so the process id and signals are the command's."""
        return ["nsenter", f"--target={self.pid}", "--net", "--mount", "env", "-C", str(Path.cwd())]

    def start(self, *command, **options):
        """As `subprocess.Popen`. The process is killed with the network at the latest."""
        self._processes.append(subprocess.Popen([*self.wrapper, *map(str, command)], **options))
        return self._processes[-1]

    def run(self, *command, timeout=60, **options):
        """Return the output of a command that must succeed."""
        done = subprocess.run(
            [*self.wrapper, *map(str, command)], capture_output=True, text=True, timeout=timeout, **options
        )
        assert done.returncode == 0, f"{command} failed:\n{done.stdout}{done.stderr}"
        return done.stdout

    def close(self):
        self._keeper.communicate(timeout=30)
        for process in self._processes:
            process.wait(30)


class Host(_Namespace):
    def __init__(self, name, number, switch, shm_size):
        super().__init__(shm_size)
        self.name, self.address = name, f"10.77.0.{number}"
        self.shm = Path(f"/proc/{self.pid}/root/dev/shm")  # its /dev/shm, as the test sees it
        self._switch, self._port = switch, f"port{number}"

    def _plug_in(self):
        _ip(self._switch, f"link add {self._port} type veth peer name eth0 netns {self.pid}")
        _ip(self, f"address add {self.address}/24 dev eth0", "link set eth0 up")
        _ip(self._switch, f"link set {self._port} master switch up")

    def cut(self):
        """Drop all its packets silently. Its own interface stays up, as when a distant switch fails."""
        _ip(self._switch, f"link set {self._port} nomaster")

    def restore(self):
        _ip(self._switch, f"link set {self._port} master switch")

    def call(self, function, *arguments, **keywords):
        """Call `function` on a thread whose sockets, and those of threads that it starts, are this host's.

        gRPC connects from threads that it shares across the process, so use HTTP, or `run`.
        """

        def inside():
            with Path(f"/proc/{self.pid}/ns/net").open() as namespace:
                if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), "setns failed")
            return function(*arguments, **keywords)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(inside).result()

    def fetch(self, port, path):
        """The text of a page that this host serves."""

        def get():
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://{self.address}:{port}{path}", timeout=10) as response:
                return response.read().decode()

        return self.call(get)


class Network:
    """Use it in a `with`. Afterwards no process, link or file of its hosts is left."""

    def __enter__(self):
        require_cluster()
        with ExitStack() as cleanup:
            self._switch, self.hosts = _Namespace("1m"), []
            cleanup.callback(self._switch.close)
            _ip(self._switch, "link add switch up type bridge")
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception):
        self._cleanup.close()

    def host(self, name, shm_size="2g"):
        host = Host(name, len(self.hosts) + 1, self._switch, shm_size)
        self._cleanup.callback(host.close)
        self.hosts.append(host)
        host._plug_in()
        return host


class Master:
    """A running Mooncake master. `address` is the value for `--mooncake-master`."""

    RPC_PORT, METRICS_PORT = 50051, 9003

    def __init__(self, host, *flags):
        self.host, self.address, self._flags = host, f"{host.address}:{self.RPC_PORT}", flags
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it outlives the process, for `log`)
        self.start()

    def start(self):
        self.process = self.host.start(
            Path(sys.executable).with_name("mooncake_master"),
            f"--rpc_address={self.host.address}",
            f"--rpc_port={self.RPC_PORT}",
            f"--metrics_host={self.host.address}",
            f"--metrics_port={self.METRICS_PORT}",
            # A writer that dies in mid-copy holds its room for up to twice this; by default, 20 minutes.
            "--put_start_discard_timeout_sec=4",
            "--put_start_release_timeout_sec=8",
            *self._flags,
            stdout=self._log,
            stderr=subprocess.STDOUT,
        )
        wait_until(self._is_listening, what="the master's start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def restart(self):
        """It comes back knowing nothing."""
        self.kill()
        self.start()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def metrics(self):
        series = re.findall(r"^(\w\S*) (\S+)$", self.host.fetch(self.METRICS_PORT, "/metrics"), re.MULTILINE)
        return {name: float(value) for name, value in series}

    def wait_until_empty(self, timeout_s=30):
        def is_empty():
            metrics = self.metrics()
            return metrics["master_key_count"] == metrics["master_allocated_bytes"] == 0

        wait_until(is_empty, timeout_s, "an empty Mooncake store")

    def _is_listening(self):
        assert self.process.poll() is None, self.log
        sockets = Path(f"/proc/{self.host.pid}/net/tcp").read_text()
        return all(f":{port:04X} 00000000:0000 0A" in sockets for port in (self.RPC_PORT, self.METRICS_PORT))


def _ip(namespace, *commands):
    namespace.run("ip", "-batch", "-", input="\n".join(commands) + "\n")
