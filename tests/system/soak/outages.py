"""Kills and reloads the server's models, and tells the clients whether that may have disturbed them."""

import random
import threading
import time

from tests.support.model_control import ModelControl
from tests.support.server import wait_until

KILLED, RELOAD = ("dit", "ar", "coordinator", "adapters"), "reload"
RESTORE_S = 90


class Outages:
    def __init__(self, server, answers, seed):
        self._server, self._answers, self._seed = server, answers, seed
        self.restores_s, self.folders = [], [server.run_folder]
        self.kind, self.weights = None, 0  # of the latest outage, and the checkpoint that it left
        self.up = threading.Event()
        self.up.set()
        self._count = 0  # it is odd during an outage

    def watch(self):
        """Wait for the ports to open. Return a function that says whether there has been an outage since."""
        self.up.wait()
        count = self._count
        return lambda: bool(count % 2) or self._count > count

    def cause(self, kind):
        self.kind = "a reload" if kind == RELOAD else "a kill"
        self._count += 1
        if kind in (RELOAD, "ar"):  # so some restarts find other weights too
            self._answers.change_weights()
            self.weights ^= 1
        if kind == RELOAD:
            self._reload()
        else:
            self._kill(kind)
        self._count += 1
        self.up.set()

    def _kill(self, part):
        self.up.clear()  # or the clients would use up their requests on a closed port
        server = self._server
        starts, killed = server.log.count("ready on"), time.monotonic()
        server.stub(f"bagel_{part}").kill()
        wait_until(lambda: server.log.count("ready on") > starts, RESTORE_S, "the restart")
        self.restores_s.append(time.monotonic() - killed)
        self.folders.append(server.run_folder)

    def _reload(self):
        """One model at a time and in any order, while the clients go on."""
        server = self._server
        for part in random.Random(f"{self._seed}/outage {self._count}").sample(KILLED, len(KILLED)):
            old = server.stub(f"bagel_{part}")
            (server.run_folder / f"models/bagel_{part}/1/model.py").touch()
            ModelControl(server).load(f"bagel_{part}")
            wait_until(lambda old=old: not old.is_running(), RESTORE_S, f"the end of the old {part}")
