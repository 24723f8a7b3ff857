"""A login node or a batch job: limited address space, packages from PYTHONPATH, and a terminal that goes."""

import http.client
import itertools
import os
import signal
import subprocess
import sys
import sysconfig
from contextlib import closing

import psutil
import pytest

from tests.support.calls import Call
from tests.support.footprint import entries
from tests.support.install import ROOT
from tests.support.server import COMMAND, SERVE, Server, free_port_flags, free_ports, wait_until
from tests.support.workload import CHAT, ENDLESS_FLAGS, ENDLESS_PICTURE
from triton_omni import Client
from triton_omni.api.errors import Overloaded

# A stand-in for 512 cores: the tokenizer starts a thread for each, and glibc gives every thread an arena.
MANY_CORES = {"RAYON_NUM_THREADS": "512", "MALLOC_ARENA_TEST": "4096"}


def limited(gib, redirections=""):
    return ["bash", "-c", f'ulimit -v {gib << 20} && exec "$@" {redirections}', "bash"]


class ServerInTerminal(Server):
    """It listens on ::1, within 32 GiB, and its Python has no package of its own."""

    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "bare"], check=True)
        path = f"{ROOT}/python_backends:{sysconfig.get_path('purelib')}"
        self._shown = b""
        ours, self._theirs = os.openpty()
        os.set_blocking(ours, False)
        self.terminal = os.fdopen(ours, "rb", buffering=0)
        attached = limited(32, f"<>{os.ttyname(self._theirs)} >&0 2>&0")
        (self.openai_port,) = free_ports(1)
        super().__init__(
            *("--host", "[::1]", "--openai-port", self.openai_port, *ENDLESS_FLAGS),
            command=[folder / "bare/bin/python", *SERVE[1:]],
            wrapper=["env", "--default-signal=HUP", "setsid", *attached],
            env={**os.environ, **MANY_CORES, "PYTHONPATH": path},
        )
        self.http, self.grpc = f"[::1]:{self.http_port}", f"[::1]:{self.grpc_port}"

    @property
    def log(self):
        while not self.terminal.closed and (more := self.terminal.read(1 << 16)):
            self._shown += more
        return self._shown.decode(errors="replace")

    def __exit__(self, *exception):
        self.terminal.close()
        os.close(self._theirs)
        super().__exit__(*exception)


def status_of_a_form(address, megabytes):
    """`curl -d` labels any body so."""
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Content-Length": megabytes << 20}
    with closing(http.client.HTTPConnection(address, timeout=200)) as connection:
        body = itertools.repeat(b"a" * (1 << 20), megabytes)
        connection.request("POST", "/v2/models/bagel/generate", body, headers)
        return connection.getresponse().status


def test_the_demo_serves_on_a_shared_host_and_drains_when_its_terminal_goes(tmp_path):
    with ServerInTerminal(tmp_path) as server:
        folder, triton = server.run_folder, server.stub("bagel_ar").parent()
        assert f"the playground is at http://[::1]:{server.openai_port}/" in server.log
        assert "--allow-gpu-metrics=false" in triton.cmdline()
        # Past the largest request, of 544 MiB. Triton answers 500 to what is not JSON.
        assert status_of_a_form(server.http, 600) == 500
        for address in server.http, server.grpc:
            assert Client(address).generate(text_input="a red circle", num_inference_steps=2).image

        running = Call(server, "sse", ENDLESS_PICTURE).wait_for("step")
        server.terminal.close()
        os.killpg(server.process.pid, signal.SIGHUP)  # as the shell does, after the kernel
        wait_until(lambda: Call(server, "http", CHAT).error())
        assert isinstance(Call(server, "http", CHAT).error(), Overloaded)
        steps = len(running.events)
        wait_until(lambda: len(running.events) > steps, what="another step")
        running.cancel()
        assert server.process.wait(60) == 0
    assert not psutil.pid_exists(triton.pid)
    assert entries(folder) == []


def last_words(gib, *arguments):
    # What these libraries reserve would otherwise depend on the host's cores.
    one_thread = {f"{library}_NUM_THREADS": "1" for library in ("OPENBLAS", "OMP", "RAYON")}
    command, env = [*limited(gib), *COMMAND, *arguments], {**os.environ, **one_thread}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert done.returncode == 1, done.stderr
    return done.stderr.splitlines()[-1]


@pytest.mark.parametrize("arguments", [["serve"], ["generate", "hello", "--modality=text"]])
def test_too_little_address_space_is_refused(arguments):
    cause = "ulimit -v allows each process 1.0 GiB of address space, and a server needs at least 4 GiB"
    assert last_words(1, *arguments) == f"triton-omni: error: {cause}"


def test_a_triton_that_is_refused_a_thread_does_not_hang_the_start():
    too_many = "--backend-config=python,thread-pool-size=1000"  # with stacks of 8 MiB
    # Only one model: Triton would abort on the next, for which no thread starts at all.
    alone = "--model-control-mode=explicit", "--load-model=bagel_preprocess"
    error = last_words(4, "serve", "--device=cpu", *free_port_flags(), "--", too_many, *alone)
    assert "tritonserver hung while starting" in error
    assert "ulimit -v allows each process 4.0 GiB of address space" in error
