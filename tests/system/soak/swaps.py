"""Keeps changing one adapter's name, and records what it may have stood for at each time."""

import itertools
import math
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from tests.system.soak.answers import SWAPPED
from triton_omni import Client
from triton_omni.api.errors import Overloaded, RequestError, StageFailed

_LONGEST_PAUSE_S = 0.3
_UNLOADED_SHARE = 0.15


@dataclass
class _Period:
    digest: str | None  # None while the name is unloaded
    since: float
    until: float = math.inf


class History:
    """A change may act as soon as it is sent, and what it replaces may last until the server confirms it."""

    def __init__(self):
        self._periods = [_Period(None, -math.inf)]

    def propose(self, digest):
        self._periods.append(_Period(digest, time.monotonic()))

    def retract(self):
        self._periods[-1].until = -math.inf

    def confirm(self, digest):
        now = time.monotonic()
        for period in self._periods:
            if period.digest != digest:
                period.until = min(period.until, now)

    def between(self, start, end):
        """Return the digests that the name may have had at some moment from `start` to `end`."""
        return {each.digest for each in self._periods if each.since <= end and start <= each.until}


class Swapper:
    def __init__(self, server, versions, outages, seed):
        """`versions` has the adapters' folders by digest. They take turns, so that a stale one shows."""
        self.history, self.outcomes, self.violations = History(), Counter(), []
        self._versions, self._outages = itertools.cycle(versions.items()), outages
        self._clients, self._dice = (server.client, Client(server.http)), random.Random(f"{seed}/swaps")

    @contextmanager
    def running(self):
        """The name is unloaded after the block, so that nothing of any version may be left."""
        stop = threading.Event()

        def swap():
            while not stop.wait(self._dice.uniform(0, _LONGEST_PAUSE_S)):
                self._change(unload=self._dice.random() < _UNLOADED_SHARE)

        self._change(unload=False)
        with ThreadPoolExecutor(1) as thread:
            swapping = thread.submit(swap)
            try:
                yield
            finally:
                stop.set()
        swapping.result()
        self._change(unload=True)

    def _change(self, *, unload):
        was_disturbed, client = self._outages.watch(), self._dice.choice(self._clients)
        try:
            is_loaded = self._check_listing(client) is not None
            if not unload:
                outcome = self._load(client, "replaced" if is_loaded else "loaded")
            elif is_loaded:
                outcome = self._unload(client)
            else:
                return
        except (RequestError, ConnectionError) as error:
            outcome = f"failed at {self._outages.kind}"
            if not (was_disturbed() and isinstance(error, StageFailed | ConnectionError)):
                outcome = "WRONG"
                self.violations.append(f"a change of the adapter: {error!r}")
        self.outcomes[outcome] += 1

    def _check_listing(self, client):
        """This finds what a restart has lost or brought back, and whether a failed change has acted."""
        digest, now = client.list_adapters().get(SWAPPED), time.monotonic()
        if digest not in (possible := self.history.between(now, now)):
            self.violations.append(f"the adapter is listed as {digest}, and not one of {possible}")
            self.history.propose(digest)
        self.history.confirm(digest)
        return digest

    def _load(self, client, outcome):
        digest, folder = next(self._versions)
        self.history.propose(digest)
        try:
            if (given := client.load_adapter(SWAPPED, folder)) != digest:
                self.violations.append(f"{folder.name} has the digest {given}, and with --lora {digest}")
        except Overloaded:
            self.history.retract()
            return "refused, as requests held the room"
        self.history.confirm(digest)
        return outcome

    def _unload(self, client):
        self.history.propose(None)
        client.unload_adapter(SWAPPED)
        self.history.confirm(None)
        return "unloaded"
