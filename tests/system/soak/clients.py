"""Sends the soak's requests, and judges how each one ends."""

import random
import threading
import time
from collections import Counter
from concurrent import futures

from tests.support.calls import ROUTES, STREAMS, Call
from tests.system.soak.answers import SWAPPED, reported_digest
from triton_omni.api.errors import Cancelled, InvalidArgument, Overloaded, StageFailed, Timeout

CLIENTS = 20
HANG_S = 120
REFUSED_PAUSE_S = 2  # or a reload would use up the requests
USERS = ("", "ann", "bob")
# Inside the ensemble, nothing of ours stands between Triton's error and the client.
DEAD_COORDINATOR = "'bagel_coordinator_0_0' is not healthy"


class Clients:
    def __init__(self, server, answers, outages, history, seed):
        self._server, self._answers, self._seed = server, answers, seed
        self._outages, self._history = outages, history
        self.outcomes, self.violations = Counter(), []
        self.seen, self.versions = Counter(), set()  # in right answers
        self._usual_s, self._lock = dict.fromkeys(answers.requests, 0.2), threading.Lock()

    def send(self, numbers, outages=()):
        """Send these requests, and cause these outages at even intervals."""
        with futures.ThreadPoolExecutor(CLIENTS) as clients:
            sent = [clients.submit(self._request, number) for number in numbers]
            try:
                for index, kind in enumerate(outages, 1):
                    sent[index * len(sent) // (len(outages) + 1)].result()
                    self._outages.cause(kind)
                for request in sent:
                    request.result()
            finally:
                self._outages.up.set()
                clients.shutdown(cancel_futures=True)

    def _request(self, number):
        dice = random.Random(f"{self._seed}/{number}")
        name, cancel = dice.choice(self._answers.choices), number % 4 == 0
        inputs, route = self._answers.requests[name], dice.choice(STREAMS if cancel else ROUTES)
        was_disturbed, serving, started = self._outages.watch(), self._outages.weights, time.monotonic()
        timeout_ms = 1 + round(dice.uniform(0, 2000 * self._usual_s[name])) if number % 8 == 1 else None
        extra = {"priority": dice.randrange(6), "previews": dice.randrange(4), "user": dice.choice(USERS)}
        extra |= {"timeout_ms": timeout_ms} if timeout_ms else {}
        call = Call(self._server, route, inputs | extra)
        if cancel:
            try:
                call.error(dice.uniform(0, self._usual_s[name]))
            except futures.TimeoutError:
                call.cancel()
        try:
            error = call.error(HANG_S)
        except futures.TimeoutError:
            raise AssertionError(f"request {number}, {name} over {route}, hangs") from None

        disturbed, ended = was_disturbed(), time.monotonic()
        is_swapped = inputs.get("lora") == SWAPPED
        digests = self._history.between(started, ended) if is_swapped else set()
        fault = error or "other bytes"
        if error is None and is_swapped and reported_digest(call) not in digests:
            outcome, fault = "WRONG", f"the adapter {reported_digest(call)}, and not one of {digests}"
        elif error is None and self._answers.is_right(call, name, (0, 1) if disturbed else (serving,)):
            outcome = "right, before its cancellation" if cancel else "right"
            self._usual_s[name] = ended - started
            self._count_what_it_shows(call, inputs, ended)
        elif cancel and isinstance(error, Cancelled):
            outcome = "cancelled"
        elif isinstance(error, Overloaded) and (timeout_ms or "the server is full" in error.detail):
            outcome = f"refused, as {'the server was full' if 'is full' in error.detail else 'too late'}"
            time.sleep(self._usual_s[name])  # or refusals would use up the requests
        elif None in digests and isinstance(error, InvalidArgument) and f"lora is '{SWAPPED}'" in str(error):
            outcome = "refused, as its adapter was unloaded"
            time.sleep(self._usual_s[name])
        elif timeout_ms and isinstance(error, Timeout):
            outcome = "timed out"
        elif disturbed and isinstance(error, StageFailed | ConnectionError):
            how = "failed by name" if isinstance(error, StageFailed) else "disconnected"
            outcome = f"{how} at {self._outages.kind}"
            time.sleep(REFUSED_PAUSE_S)
        elif disturbed and route not in STREAMS and DEAD_COORDINATOR in str(error):
            outcome = "refused by Triton at a kill"
        else:
            outcome = "WRONG"
        with self._lock:
            self.outcomes[outcome] += 1
            if outcome == "WRONG":
                self.violations.append(f"request {number}, {name} over {route}: {fault!r}")

    def _count_what_it_shows(self, call, inputs, ended):
        with self._lock:
            self.seen["previews"] += len(call.previews)
            self.seen["later rounds"] += len(call.info.get("rounds", [])[1:])
            self.seen["edits" if "images" in inputs else "draws"] += bool(call.result().trajectory)
            if inputs.get("lora") == SWAPPED:
                self.versions.add(digest := reported_digest(call))
                self.seen["uploaded"] += 1
                self.seen["outlived"] += digest not in self._history.between(ended, ended)
