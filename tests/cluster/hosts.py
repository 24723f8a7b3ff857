"""Real servers on test hosts, and a steady load for them."""

import itertools
import os
import re
import threading
import time

from tests.support import reference
from tests.support.calls import Call
from tests.support.server import IDLE_GAUGES, Ports, Server, wait_until
from triton_omni import Client
from triton_omni.api.errors import RequestError

KEY = "key-of-the-test-cluster"
# Bytes depend on the thread count, so every server has the same. With one, they do not fight over the cores.
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1", "TRITON_OMNI_CLUSTER_KEY": KEY, "RESOLV_MULTI": "on"}
MODEL = ("--model", reference.CHECKPOINT, "--dtype", "float32", "--max-steps", 10_000)


class HostedServer(Server):
    """`serve` on `host`. It starts at once, and is ready after `wait_until_started`."""

    def __init__(self, host, master, *flags, wrapper=()):
        self.host, self._master, self._flags = host, master, flags
        mooncake = "--mooncake-master", master.address, "--kv-store-bytes", "64MiB"
        super().__init__(
            *MODEL,
            "--host",
            host.address,
            *mooncake,
            *flags,
            wrapper=[*host.wrapper, *wrapper],
            ports=Ports(),
            env=ENVIRONMENT,
        )
        self.http, self.grpc = f"{host.address}:8000", f"{host.address}:8001"
        self.client = Client(f"http://{self.http}")

    def wait_until_started(self):
        return self.__enter__()

    def again(self, *flags):
        """A new server in the place of this one, which has ended."""
        return HostedServer(self.host, self._master, *self._flags, *flags)

    def call(self, inputs, route="sse"):
        return self.host.call(Call, self, route, inputs)

    def sickness(self):
        """Why `health` fails, if it does."""
        try:
            self.host.call(self.client.check_health)
        except (RequestError, ConnectionError) as error:
            return str(error)
        return None

    def metrics_page(self):
        return self.host.fetch(8002, "/metrics")

    def wait_for_replicas(self, count, timeout_s=60):
        try:
            wait_until(
                lambda: self.metrics()['replicas{stage="dit"}'] == count, timeout_s, f"{count} replicas"
            )
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log[-3000:]}") from None

    def wait_until_idle(self):
        def gauges():
            pattern = "|".join([*IDLE_GAUGES, "requests_waiting"])
            return [value for name, value in self.metrics().items() if re.match(pattern, name)]

        wait_until(lambda: not any(gauges()), what="idle gauges")
        assert len(gauges()) >= len(IDLE_GAUGES)
        assert [path for path in self.host.shm.glob("*/*") if re.fullmatch("[0-9a-f]{64}", path.name)] == []


class Load:
    """Clients that send `requests` in turn for the length of a `with`. `outcomes` then has every ending."""

    DEADLINE_S = 40
    _CLIENTS, _MOST_EACH = 4, 500

    def __init__(self, front, requests):
        self.outcomes = []  # the request's name, its `Bytes` or its error, and the seconds that it took
        self._front, self._requests, self._stop = front, list(requests.items()), threading.Event()
        self._threads = [threading.Thread(target=self._send, args=(n,)) for n in range(self._CLIENTS)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        wait_until(lambda: self.outcomes, self.DEADLINE_S, "a first ending")
        return self

    def __exit__(self, *exception):
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def wait_for_more(self):
        enough = len(self.outcomes) + 2 * self._CLIENTS
        wait_until(lambda: len(self.outcomes) >= enough, 2 * self.DEADLINE_S, "more endings")

    def _send(self, client):
        route = ("sse", "http")[client % 2]
        for name, inputs in itertools.islice(itertools.cycle(self._requests), client, self._MOST_EACH):
            if self._stop.is_set():
                return
            began = time.monotonic()
            call = self._front.call({**inputs, "timeout_ms": 1000 * self.DEADLINE_S}, route)
            try:
                outcome = call.result(2 * self.DEADLINE_S)
            except Exception as error:
                outcome = error
            self.outcomes.append((name, outcome, time.monotonic() - began))
