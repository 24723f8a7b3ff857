"""A real `triton-omni serve` on free loopback ports."""

import contextlib
import itertools
import os
import re
import shlex
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import psutil
from click.testing import CliRunner

from triton_omni import Client
from triton_omni.serving.launcher.installation import find_tritonserver

COMMAND = [sys.executable, "-m", "triton_omni"]
SERVE = [*COMMAND, "serve"]
IDLE_GAUGES = ("requests_in_flight", "kv_blocks_in_use", "kv_leased_bytes")
START_S = 300  # for a server or a group of ranks; two slow, shared cores take up to 70 s

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# A server binds its ports seconds after they are chosen. So they come from below the range that the kernel
# deals out, and from a stretch that no other worker of this run uses.
_worker = os.environ.get("PYTEST_XDIST_WORKER")  # such as gw0
_stretch = os.getppid() + int(_worker[2:]) if _worker else os.getpid()
_first_port = 12_000 + _stretch % 40 * 500
_ports = itertools.cycle(range(_first_port, _first_port + 500))


def free_ports(count):
    return list(itertools.islice(filter(_is_free, _ports), count))


class Ports(NamedTuple):
    """Triton's three ports."""

    http: int = 8000
    grpc: int = 8001
    metrics: int = 8002

    @classmethod
    def free(cls):
        return cls(*free_ports(3))

    def as_settings(self):
        return {f"{name}_port": port for name, port in self._asdict().items()}

    def as_flags(self):
        return [f"--{name}-port={port}" for name, port in self._asdict().items()]


def free_port_flags():
    return Ports.free().as_flags()


def _is_free(port):
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError:
        return False
    return True


def wait_until(condition, timeout_s=30, what="the condition"):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{what} did not hold within {timeout_s} s"
        time.sleep(0.05)
    return value


@contextlib.contextmanager
def suspended(process):
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def assert_only_cached(store_files, cached_bytes, device_tier=False):
    """An idle store holds the span cache and nothing else. Only a span on the device has an empty key."""
    sizes = [path.stat().st_size for path in store_files]
    if device_tier and 0 in sizes:
        assert sum(sizes) + sizes.count(0) <= cached_bytes
    else:
        assert all(sizes)
        assert sum(sizes) == cached_bytes


def run_command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options
    )


def assert_one_line(done, text):
    """Assert that a command failed with a single line, which contains `text`."""
    assert done.returncode == 1
    assert len(done.stderr.splitlines()) == 1, done.stderr
    assert done.stderr.startswith("triton-omni: error: ")
    assert text in done.stderr


def render(folder, *flags):
    """Run `triton-omni repository` in this process, and return click's result."""
    from triton_omni.cli.server import repository  # here, as the cluster's many small processes never need it

    written = CliRunner().invoke(
        repository, list(map(str, ["--out", folder, *flags])), catch_exceptions=False
    )
    assert written.exit_code == 0, written.output
    return written


class Server:
    """Use it in a `with`: it is ready inside the block, and stopped after it.

    `wrapper` is a program that runs `command`, such as `nohup`. The server is told to use free ports,
    unless `ports` says which ones it will take by itself.
    """

    def __init__(self, *flags, command=SERVE, wrapper=(), ports=None, env=None):
        if ports is None:
            ports = Ports.free()
            flags = *ports.as_flags(), *flags
        self.http_port, self.grpc_port, self.metrics_port = ports
        self.http, self.grpc = f"127.0.0.1:{self.http_port}", f"127.0.0.1:{self.grpc_port}"
        self.client = Client(f"grpc://{self.grpc}")
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it outlives the block, for `log`)
        arguments = [*wrapper, *command, *map(str, flags)]
        self.process = subprocess.Popen(arguments, stdout=self._log, stderr=subprocess.STDOUT, env=env)

    def __enter__(self):
        try:
            wait_until(lambda: self.process.poll() is not None or self.has_started(), START_S, "start")
            assert self.process.poll() is None, self.log
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()

    def has_started(self):
        return "triton-omni: ready on" in self.log

    def stop(self):
        """Return the exit status."""
        self.process.terminate()
        try:
            return self.process.wait(100)
        finally:
            self.process.kill()

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")

    def is_ready(self):
        try:
            with _direct.open(f"http://{self.http}/v2/health/ready", timeout=5):
                return True
        except OSError:
            return False

    def metrics(self):
        """Our series, such as `requests_total{modality="text",outcome="success"}`, without the prefix."""
        series = re.findall(r"^triton_omni_(\S+) (\S+)$", self.metrics_page(), re.MULTILINE)
        return {name: float(value) for name, value in series}

    def metrics_page(self):
        with _direct.open(f"http://127.0.0.1:{self.metrics_port}/metrics", timeout=10) as response:
            return response.read().decode()

    def stub(self, model):
        """The process of one of this server's models, such as `bagel_dit`."""
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if any(argument.endswith(f"/{model}/1/model.py") for argument in process.cmdline()):
                    return process
        raise LookupError(model)

    @property
    def run_folder(self):
        return Path(f"/dev/shm/triton-omni-{self.stub('bagel_ar').environ()['TRITON_OMNI_RUN']}")

    def store_files(self):
        return [path for path in self.run_folder.iterdir() if re.fullmatch(r"[0-9a-f]{64}", path.name)]

    def wait_until_idle(self):
        wait_until(lambda: not any(self.metrics()[gauge] for gauge in IDLE_GAUGES), what="idle gauges")
        assert_only_cached(
            self.store_files(), self.metrics()["span_cache_bytes"], "shared weights" in self.log
        )


class PlainTriton(Server):
    """`tritonserver` itself, with nothing of our launcher."""

    def __init__(self, scratch, ports, *flags, wrapper=(), env=None):
        triton = find_tritonserver(scratch)
        env = {**(env or {}), **triton.environment}
        super().__init__(*flags, command=triton.command, wrapper=wrapper, ports=ports, env=env)

    @classmethod
    def rendered(cls, scratch, *settings, triton_flags=()):
        """Write a repository into `scratch / "models"`, and start Triton with the flags that are printed."""
        ports = Ports.free()
        written = render(scratch / "models", *settings, *ports.as_flags())
        return cls(scratch, ports, *shlex.split(written.stdout), *triton_flags)

    def has_started(self):
        return "Started Metrics Service" in self.log
