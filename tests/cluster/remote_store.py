"""A store in a process on a test host, driven from the test. Mooncake must not start anywhere else."""

import shutil
import socket
import sys
import tempfile
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace

from tests.support.held_store import Counts
from triton_omni.kv.opening import open_store
from triton_omni.settings import parse_settings


class Process:
    """Runs importable functions. Each gets the process's own namespace object first."""

    def __init__(self, host):
        ours, theirs = socket.socketpair()
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115 (it outlives the process, for `log`)
        with theirs:
            self.process = host.start(
                *(sys.executable, "-m", __name__, theirs.fileno()),
                pass_fds=[theirs.fileno()],
                stderr=self._log,
            )
        self._connection = Connection(ours.detach())

    def begin(self, function, *arguments, **keywords):
        self._connection.send((function, arguments, keywords))

    def result(self):
        assert self._connection.poll(90), self.log
        outcome = self._connection.recv()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def run(self, function, *arguments, **keywords):
        self.begin(function, *arguments, **keywords)
        return self.result()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def leave(self):
        """Let it end as a program does, and return its exit status."""
        self._connection.close()
        return self.process.wait(60)

    @property
    def log(self):
        return Path(self._log.name).read_text(errors="replace")


class RemoteStore(Process):
    """Pass new ones through `opened`, which lets several start at once."""

    def __init__(self, host, master, *, owner, **settings):
        super().__init__(host)
        self.begin(_open, {"mooncake_master": master.address, "kv_store_bytes": 8 << 20, **settings}, owner)

    def __getattr__(self, method):
        return partial(self.run, call, method)


def opened(*stores):
    for store in stores:
        store.result()
    return stores


def call(here, method, *arguments, **keywords):
    return getattr(here.store, method)(*arguments, **keywords)


def _open(here, settings, owner):
    (folder := Path("/dev/shm/store")).mkdir(exist_ok=True)
    here.metrics = Counts()
    settings = parse_settings(settings)
    budget = int(settings.kv_store_bytes or shutil.disk_usage(folder).free // 2) if owner else None
    here.store = open_store(settings, folder, here.metrics, budget)


def _serve(connection):
    here = SimpleNamespace()
    while True:
        try:
            function, arguments, keywords = connection.recv()
        except EOFError:
            return
        try:
            outcome = function(here, *arguments, **keywords)
        except Exception as error:
            outcome = error
        connection.send(outcome)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
