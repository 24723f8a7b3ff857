"""Too many clients, cancellations and killed stages against one `serve`: python -m tests.system.soak

The kills come in the first part of the run. Memory is read in the rest, as a restart would hide a leak.
"""

import argparse
import itertools
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent import futures
from pathlib import Path

from tests.support import footprint, reference, small, workload
from tests.support.calls import ROUTES, STREAMS, Call
from tests.support.server import IDLE_GAUGES, Server, wait_until
from triton_omni.api.errors import Cancelled, Overloaded, StageFailed, Timeout
from triton_omni.bagel.random_weights import write_random_checkpoint

CLIENTS, ADMITTED, ADMITTED_PICTURES = 20, 16, 12
HANG_S, RESTORE_S = 120, 90
REQUESTS_PER_KILL = 800
MEGABYTE = 1 << 20
STORE = MEGABYTE  # half of it, the span cache, cannot hold the workload's spans
GROWTH_BYTES = 32 * MEGABYTE  # over all of the server's processes
# Inside the ensemble, nothing of ours stands between Triton's error and the client.
DEAD_COORDINATOR = "'bagel_coordinator_0_0' is not healthy"
CHEAP = ["picture", "chat", "sampled_chat"] * 8  # extra weight, to keep the run short


class Soak:
    def __init__(self, server, seed):
        self.server, self.seed = server, seed
        self.outcomes, self.violations, self.restores_s = Counter(), [], []
        self.folders = [server.run_folder]
        self.requests = workload.mixed(workload.early_trigger(server.client.generate))
        self.known = {name: Call(server, "grpc", inputs).result() for name, inputs in self.requests.items()}
        self._usual_s = dict.fromkeys(self.requests, 0.2)
        self._up, self._outages, self._lock = threading.Event(), 0, threading.Lock()
        self._up.set()

    def send(self, numbers, kills=()):
        """Send these requests, kill these parts at even intervals, and wait until the server is idle."""
        with futures.ThreadPoolExecutor(CLIENTS) as clients:
            sent = [clients.submit(self._request, number) for number in numbers]
            try:
                for index, part in enumerate(kills, 1):
                    sent[index * len(sent) // (len(kills) + 1)].result()
                    self._kill(part)
                for request in sent:
                    request.result()
            finally:
                self._up.set()
                clients.shutdown(cancel_futures=True)
        self.server.wait_until_idle()

    def _kill(self, part):
        self._up.clear()  # or the clients would use up their requests on a closed port
        self._outages += 1
        self.server.stub(f"bagel_{part}").kill()
        killed = time.monotonic()
        wait_until(lambda: self.server.log.count("ready on") > self._outages, RESTORE_S, "the restart")
        self.restores_s.append(time.monotonic() - killed)
        self.folders.append(self.server.run_folder)
        self._up.set()

    def _request(self, number):
        dice = random.Random(f"{self.seed}/{number}")
        name, cancel = dice.choice([*self.requests, *CHEAP]), number % 4 == 0
        route = dice.choice(STREAMS if cancel else ROUTES)
        self._up.wait()
        outages, started = self._outages - (not self._up.is_set()), time.monotonic()
        timeout_ms = 1 + round(dice.uniform(0, 2000 * self._usual_s[name])) if number % 8 == 1 else None
        extra = {"priority": dice.randrange(6)} | ({"timeout_ms": timeout_ms} if timeout_ms else {})
        call = Call(self.server, route, self.requests[name] | extra)
        if cancel:
            try:
                call.error(dice.uniform(0, self._usual_s[name]))
            except futures.TimeoutError:
                call.cancel()
        try:
            error = call.error(HANG_S)
        except futures.TimeoutError:
            raise AssertionError(f"request {number}, {name} over {route}, hangs") from None

        if error is None and call.result() == self.known[name]:
            outcome = "right, before its cancellation" if cancel else "right"
            self._usual_s[name] = time.monotonic() - started
        elif cancel and isinstance(error, Cancelled):
            outcome = "cancelled"
        elif isinstance(error, Overloaded) and (timeout_ms or "the server is full" in error.detail):
            outcome = f"refused, as {'the server was full' if 'is full' in error.detail else 'too late'}"
            time.sleep(self._usual_s[name])  # or refusals would use up the requests
        elif timeout_ms and isinstance(error, Timeout):
            outcome = "timed out"
        elif self._outages > outages and isinstance(error, StageFailed | ConnectionError):
            outcome = f"{'failed by name' if isinstance(error, StageFailed) else 'disconnected'} at a kill"
        elif self._outages > outages and route not in STREAMS and DEAD_COORDINATOR in str(error):
            outcome = "refused by Triton at a kill"
        else:
            outcome = "WRONG"
            self.violations.append(f"request {number}, {name} over {route}: {error or 'other bytes'!r}")
        with self._lock:
            self.outcomes[outcome] += 1


def run(checkpoint, requests, seed=0, share_weights=False):
    """Print a report, and return the violations."""
    started = time.monotonic()
    flags = ["--dtype", "float32", "--kv-cache-tokens", 2 * workload.TIGHT_POOL, "--kv-store-bytes", STORE]
    flags += ["--max-requests", ADMITTED, "--max-image-requests", ADMITTED_PICTURES]
    flags += ["--share-weights"] * share_weights
    parts = itertools.cycle(["dit", "ar", "coordinator"])
    kills = list(itertools.islice(parts, max(1, requests // REQUESTS_PER_KILL)))
    with Server("--model", checkpoint, *flags) as server:
        baseline = footprint.shm_use(server)
        soak, memory = Soak(server, seed), []
        marks = [requests * tenths // 10 for tenths in (4, 6, 7, 8, 9, 10)]
        soak.send(range(marks[0]), kills)
        for first, last in itertools.pairwise(marks):  # the first of these warms the last server up
            soak.send(range(first, last))
            memory.append(footprint.resident_bytes(server))
        gauges = {name: server.metrics()[name] for name in IDLE_GAUGES}
        shm = footprint.shm_use(server)
        hits, cached = (int(server.metrics()[name]) for name in ("cache_hits_total", "span_cache_bytes"))
        preemptions = int(server.metrics()["preemptions_total"])
        restarts, status = server.log.count("ready on") - 1, server.stop()
    left = [entry for folder in soak.folders for entry in footprint.entries(folder)]

    readings = ", ".join(f"{size / MEGABYTE:.0f}" for size in memory)
    restores = ", ".join(f"{part} {s:.1f} s" for part, s in zip(kills, soak.restores_s, strict=True))
    checks = {
        f"{restarts} restarts; restored after {restores}": restarts == len(kills),
        f"overloaded, with {preemptions} preemptions": soak.outcomes["refused, as the server was full"],
        f"gauges: {gauges}": not any(gauges.values()),
        f"span cache: {hits} hits since the last restart, {cached} bytes": hits and cached <= STORE // 2,
        f"other /dev/shm files and bytes: {baseline} at the start, {shm} at the end": shm == baseline,
        f"resident MiB from request {marks[1]} on: {readings}": memory[-1] - memory[0] <= GROWTH_BYTES,
        f"exit status {status}, {len(left)} entries left in /dev/shm": status == 0 and not left,
    }
    print(f"{requests} requests from {CLIENTS} clients in {time.monotonic() - started:.0f} s")
    print(*(f"{count:6} {outcome}" for outcome, count in soak.outcomes.most_common()), *checks, sep="\n")
    return soak.violations + [line for line, holds in checks.items() if not holds]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--share-weights", action="store_true", help="with KV on the device, as on one GPU")
    options = parser.parse_args()
    if options.requests < 10:
        parser.error("--requests must be at least 10")
    with tempfile.TemporaryDirectory() as folder:
        write_random_checkpoint(Path(folder), small.CONFIG, reference.CHECKPOINT / "tokenizer.json")
        violations = run(folder, options.requests, options.seed, options.share_weights)
    sys.exit("\n".join(f"VIOLATION: {line}" for line in violations) or None)


if __name__ == "__main__":
    main()
