"""One soak, from the server's start to the report.

The outages come in the first part of the run. Memory is read in the rest, as a restart would hide a leak.
"""

import itertools
import time

from tests.support import footprint
from tests.support.server import IDLE_GAUGES, Server
from tests.system.soak.answers import Answers
from tests.system.soak.clients import CLIENTS, Clients
from tests.system.soak.outages import KILLED, RELOAD, Outages
from tests.system.soak.swaps import Swapper

ADMITTED, ADMITTED_PICTURES = 16, 12
REQUESTS_PER_OUTAGE = 600
FEWEST_VERSIONS, MOST_VERSIONS, REQUESTS_PER_VERSION = 5, 32, 100
MEGABYTE = 1 << 20
STORE = MEGABYTE  # half of it, the span cache, cannot hold the workload's spans
UPLOADS = 600_000  # bytes, for about eight versions
GROWTH_BYTES = 32 * MEGABYTE  # over all of the server's processes


def run(checkpoint, scratch, requests, seed=0, share_weights=False):
    """Print a report, and return the violations."""
    versions = min(max(requests // REQUESTS_PER_VERSION, FEWEST_VERSIONS), MOST_VERSIONS)
    started, answers = time.monotonic(), Answers(checkpoint, scratch, versions)
    kinds = itertools.cycle([KILLED[0], RELOAD, *KILLED[1:]])
    planned = list(itertools.islice(kinds, max(2, requests // REQUESTS_PER_OUTAGE)))
    kills = [kind for kind in planned if kind != RELOAD]
    with Server(*_flags(answers, share_weights)) as server:
        baseline, uploads, memory = footprint.shm_use(server), footprint.uploads_folder(server), []
        outages = Outages(server, answers, seed)
        swapper = Swapper(server, answers.versions, outages, seed)
        clients = Clients(server, answers, outages, swapper.history, seed)

        def send(numbers, kinds=()):
            with swapper.running():
                clients.send(numbers, kinds)
            server.wait_until_idle()

        marks = [requests * tenths // 10 for tenths in (4, 6, 7, 8, 9, 10)]
        send(range(marks[0]), planned)
        for first, last in itertools.pairwise(marks):  # the first of these warms the last server up
            send(range(first, last))
            memory.append(footprint.resident_bytes(server))
        gauges = {name: server.metrics()[name] for name in IDLE_GAUGES}
        shm, kept = footprint.shm_use(server), [path.name for path in uploads.iterdir()]
        hits, cached = (int(server.metrics()[name]) for name in ("cache_hits_total", "span_cache_bytes"))
        preemptions = int(server.metrics()["preemptions_total"])
        restarts, status = server.log.count("ready on") - 1, server.stop()
    left = [entry for folder in [*outages.folders, uploads] for entry in footprint.entries(folder)]

    readings = ", ".join(f"{size / MEGABYTE:.0f}" for size in memory)
    restores = ", ".join(f"{part} {s:.1f} s" for part, s in zip(kills, outages.restores_s, strict=True))
    changed, total = answers.count_changed()
    checks = {
        f"{planned.count(RELOAD)} reloads of weights that change {changed} of {total} answers": changed,
        **_coverage(answers, clients, swapper),
        f"{restarts} restarts; restored after {restores}": restarts == len(kills),
        f"overloaded, with {preemptions} preemptions": clients.outcomes["refused, as the server was full"],
        f"gauges: {gauges}": not any(gauges.values()),
        f"span cache: {hits} hits since the last restart, {cached} bytes": hits and cached <= STORE // 2,
        f"other /dev/shm files and bytes: {baseline} at the start, {shm} at the end": shm == baseline,
        f"the uploads' folder after the last unload: {kept}": kept == ["adapters.json"],
        f"resident MiB from request {marks[1]} on: {readings}": memory[-1] - memory[0] <= GROWTH_BYTES,
        f"exit status {status}, {len(left)} entries left in /dev/shm": status == 0 and not left,
    }
    print(f"{requests} requests from {CLIENTS} clients in {time.monotonic() - started:.0f} s")
    _print_counts(clients.outcomes)
    print(f"{swapper.outcomes.total()} changes of an adapter")
    _print_counts(swapper.outcomes)
    print(*checks, sep="\n")
    return clients.violations + swapper.violations + [line for line, holds in checks.items() if not holds]


def _flags(answers, share_weights):
    settings = answers.settings | {
        "model": answers.folder,
        "kv_store_bytes": STORE,
        "max_adapter_bytes": UPLOADS,
        "max_requests": ADMITTED,
        "max_image_requests": ADMITTED_PICTURES,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    flags += ["--share-weights"] * share_weights
    return [*flags, "--", "--model-control-mode=explicit", "--load-model=*"]


def _coverage(answers, clients, swapper):
    """The checks that the right answers include every kind that the soak is about."""
    seen, versions = clients.seen, len(clients.versions)
    return {
        f"{seen['previews']} previews": seen["previews"],
        f"{seen['later rounds']} later rounds of interleaved answers": seen["later rounds"],
        f"trajectories of {seen['draws']} draws and {seen['edits']} edits": seen["draws"] and seen["edits"],
        f"{len(answers.versions)} versions, each with answers of its own": answers.do_versions_differ(),
        f"{seen['uploaded']} answers from {versions} of those versions": versions >= 3,
        f"{seen['outlived']} of them ended after their version had been replaced": seen["outlived"],
        f"{swapper.outcomes['replaced']} replacements": swapper.outcomes["replaced"],
    }


def _print_counts(outcomes):
    print(*(f"{count:6} {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
