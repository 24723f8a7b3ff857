"""Too many clients, cancellations, killed stages and new weights for one `serve`: python -m tests.system.soak

The outages come in the first part of the run. Memory is read in the rest, as a restart would hide a leak.
"""

import argparse
import itertools
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent import futures
from pathlib import Path

from tests.support import footprint, reference, small, workload
from tests.support.adapters import Trained
from tests.support.calls import ROUTES, STREAMS, Bytes, Call
from tests.support.edited_weights import negate_unsampled
from tests.support.model_control import ModelControl
from tests.support.server import IDLE_GAUGES, Server, wait_until
from triton_omni import Pipeline
from triton_omni.api.errors import Cancelled, Overloaded, StageFailed, Timeout
from triton_omni.bagel.loading.writer import write_random_checkpoint

CLIENTS, ADMITTED, ADMITTED_PICTURES = 20, 16, 12
HANG_S, RESTORE_S = 120, 90
REQUESTS_PER_OUTAGE = 600
REFUSED_PAUSE_S = 2  # or a reload would use up the requests
KILLED, RELOAD = ("dit", "ar", "coordinator"), "reload"
ADAPTERS, USERS = ("ink", "film"), ("", "ann", "bob")
MEGABYTE = 1 << 20
STORE = MEGABYTE  # half of it, the span cache, cannot hold the workload's spans
GROWTH_BYTES = 32 * MEGABYTE  # over all of the server's processes
# Inside the ensemble, nothing of ours stands between Triton's error and the client.
DEAD_COORDINATOR = "'bagel_coordinator_0_0' is not healthy"
CHEAP = ["picture", "chat", "sampled_chat"] * 8  # extra weight, to keep the run short


class Answers:
    """The right bytes for two checkpoints that differ in a few rows. They take turns in one folder."""

    def __init__(self, checkpoint, scratch):
        self.folder = shutil.copytree(checkpoint, scratch / "model")
        adapters = {name: Trained(self.folder, seed=seed) for seed, name in enumerate(ADAPTERS)}
        lora = [f"{name}={adapter.save(scratch / name)}" for name, adapter in adapters.items()]
        self.settings = {
            "dtype": "float32",
            "kv_cache_tokens": 2 * workload.TIGHT_POOL,
            "lora": ",".join(lora),
        }
        self.requests, self.by_weights, self.previews = {}, [], {}
        for _ in range(2):
            with Pipeline(self.folder, span_cache_bytes=0, **self.settings) as pipeline:
                self.requests = self.requests or _requests(pipeline)
                results = {name: self._generate(pipeline, name) for name in self.requests}
            self.by_weights.append(
                {name: (_weights(each.info), Bytes.of(each)) for name, each in results.items()}
            )
            self.change_weights()

    def _generate(self, pipeline, name):
        updates = []
        result = pipeline.generate(
            **self.requests[name], return_latent=True, previews=3, on_update=updates.append
        )
        previews = {(each.part, each.step): each.image_bytes for each in updates if each.event == "preview"}
        self.previews[_weights(result.info), name] = previews
        return result

    def are_previews_right(self, call, name):
        """Three previews are all that these few steps have."""
        return call.previews.items() <= self.previews[_weights(call.info), name].items()

    def change_weights(self):
        negate_unsampled(self.folder)


def _requests(pipeline):
    mixed = workload.mixed(workload.early_trigger(pipeline.generate))
    adapted = itertools.product(["picture", "edit_think", "interleaved"], ADAPTERS)
    return mixed | {f"{name} with {lora}": {**mixed[name], "lora": lora} for name, lora in adapted}


def _weights(info):
    return info["fingerprint"]["weights"]


class Soak:
    def __init__(self, server, answers, seed):
        self.server, self.answers, self.seed = server, answers, seed
        self.outcomes, self.violations, self.restores_s, self.previews = Counter(), [], [], 0
        self.later_rounds = 0  # of interleaved answers that were right
        self.folders = [server.run_folder]
        self._usual_s = dict.fromkeys(answers.requests, 0.2)
        self._up, self._lock = threading.Event(), threading.Lock()
        self._up.set()
        self._outage, self._kind, self._serving = 0, None, 0  # the first is odd during an outage

    def send(self, numbers, outages=()):
        """Send these requests, cause these outages at even intervals, and wait until the server is idle."""
        with futures.ThreadPoolExecutor(CLIENTS) as clients:
            sent = [clients.submit(self._request, number) for number in numbers]
            try:
                for index, kind in enumerate(outages, 1):
                    sent[index * len(sent) // (len(outages) + 1)].result()
                    self._cause(kind)
                for request in sent:
                    request.result()
            finally:
                self._up.set()
                clients.shutdown(cancel_futures=True)
        self.server.wait_until_idle()

    def _cause(self, kind):
        self._kind = "a reload" if kind == RELOAD else "a kill"
        self._outage += 1
        if kind in (RELOAD, "ar"):  # so some restarts find other weights too
            self.answers.change_weights()
            self._serving ^= 1
        if kind == RELOAD:
            self._reload()
        else:
            self._kill(kind)
        self._outage += 1
        self._up.set()

    def _kill(self, part):
        self._up.clear()  # or the clients would use up their requests on a closed port
        starts, killed = self.server.log.count("ready on"), time.monotonic()
        self.server.stub(f"bagel_{part}").kill()
        wait_until(lambda: self.server.log.count("ready on") > starts, RESTORE_S, "the restart")
        self.restores_s.append(time.monotonic() - killed)
        self.folders.append(self.server.run_folder)

    def _reload(self):
        """One model at a time and in any order, while the clients go on."""
        for part in random.Random(f"{self.seed}/outage {self._outage}").sample(KILLED, len(KILLED)):
            old = self.server.stub(f"bagel_{part}")
            (self.server.run_folder / f"models/bagel_{part}/1/model.py").touch()
            ModelControl(self.server).load(f"bagel_{part}")
            wait_until(lambda old=old: not old.is_running(), RESTORE_S, f"the end of the old {part}")

    def _request(self, number):
        dice = random.Random(f"{self.seed}/{number}")
        name, cancel = dice.choice([*self.answers.requests, *CHEAP]), number % 4 == 0
        route = dice.choice(STREAMS if cancel else ROUTES)
        self._up.wait()
        outage, serving, started = self._outage, self._serving, time.monotonic()
        timeout_ms = 1 + round(dice.uniform(0, 2000 * self._usual_s[name])) if number % 8 == 1 else None
        extra = {"priority": dice.randrange(6), "previews": dice.randrange(4), "user": dice.choice(USERS)}
        extra |= {"timeout_ms": timeout_ms} if timeout_ms else {}
        call = Call(self.server, route, self.answers.requests[name] | extra)
        if cancel:
            try:
                call.error(dice.uniform(0, self._usual_s[name]))
            except futures.TimeoutError:
                call.cancel()
        try:
            error = call.error(HANG_S)
        except futures.TimeoutError:
            raise AssertionError(f"request {number}, {name} over {route}, hangs") from None

        disturbed = outage % 2 or self._outage > outage
        right = [self.answers.by_weights[weights][name] for weights in ((0, 1) if disturbed else (serving,))]
        is_right = error is None and (_weights(call.info), call.result()) in right
        if is_right and self.answers.are_previews_right(call, name):
            outcome = "right, before its cancellation" if cancel else "right"
            self._usual_s[name] = time.monotonic() - started
        elif cancel and isinstance(error, Cancelled):
            outcome = "cancelled"
        elif isinstance(error, Overloaded) and (timeout_ms or "the server is full" in error.detail):
            outcome = f"refused, as {'the server was full' if 'is full' in error.detail else 'too late'}"
            time.sleep(self._usual_s[name])  # or refusals would use up the requests
        elif timeout_ms and isinstance(error, Timeout):
            outcome = "timed out"
        elif disturbed and isinstance(error, StageFailed | ConnectionError):
            outcome = (
                f"{'failed by name' if isinstance(error, StageFailed) else 'disconnected'} at {self._kind}"
            )
            time.sleep(REFUSED_PAUSE_S)
        elif disturbed and route not in STREAMS and DEAD_COORDINATOR in str(error):
            outcome = "refused by Triton at a kill"
        else:
            outcome = "WRONG"
            self.violations.append(f"request {number}, {name} over {route}: {error or 'other bytes'!r}")
        with self._lock:
            self.outcomes[outcome] += 1
            self.previews += len(call.previews) if is_right else 0
            self.later_rounds += len(call.info.get("rounds", [])[1:]) if is_right else 0


def run(checkpoint, scratch, requests, seed=0, share_weights=False):
    """Print a report, and return the violations."""
    started, answers = time.monotonic(), Answers(checkpoint, scratch)
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in answers.settings.items()]
    flags += [
        "--kv-store-bytes",
        STORE,
        "--max-requests",
        ADMITTED,
        "--max-image-requests",
        ADMITTED_PICTURES,
    ]
    flags += ["--share-weights"] * share_weights
    flags += ["--", "--model-control-mode=explicit", "--load-model=*"]
    kinds = itertools.cycle([KILLED[0], RELOAD, *KILLED[1:]])
    outages = list(itertools.islice(kinds, max(2, requests // REQUESTS_PER_OUTAGE)))
    kills = [kind for kind in outages if kind != RELOAD]
    with Server("--model", answers.folder, *flags) as server:
        baseline = footprint.shm_use(server)
        soak, memory = Soak(server, answers, seed), []
        marks = [requests * tenths // 10 for tenths in (4, 6, 7, 8, 9, 10)]
        soak.send(range(marks[0]), outages)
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
    changed = sum(
        one[1] != other[1] for one, other in zip(*map(dict.values, answers.by_weights), strict=True)
    )
    reloads = (
        f"{outages.count(RELOAD)} reloads of weights that change {changed} of {len(answers.requests)} answers"
    )
    checks = {
        reloads: changed,
        f"{soak.previews} previews": soak.previews,
        f"{soak.later_rounds} later rounds of interleaved answers": soak.later_rounds,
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
        write_random_checkpoint(
            base := Path(folder, "base"), small.CONFIG, reference.CHECKPOINT / "tokenizer.json"
        )
        violations = run(base, Path(folder), options.requests, options.seed, options.share_weights)
    sys.exit("\n".join(f"VIOLATION: {line}" for line in violations) or None)


if __name__ == "__main__":
    main()
