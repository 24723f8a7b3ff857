"""The real stages and coordinator in this process, with gates that hold chosen work back."""

import contextlib
import itertools
import queue
import threading
import time
import types
from collections import Counter
from functools import partial

import torch
from msgspec.structs import replace

from tests.support.calls import Bytes
from tests.support.server import IDLE_GAUGES, assert_only_cached, wait_until
from tests.support.workload import CHAT, EDIT
from triton_omni.api.adapters import read_adapter
from triton_omni.ar.pytorch import engine
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.bagel.files.uploads import checked_upload
from triton_omni.coordinator.coordinator import Coordinator
from triton_omni.coordinator.generation import Stages
from triton_omni.jobs import intake
from triton_omni.jobs.messages import CallInfo, Ending, Failed, RequestJob, Sample, TextJob, Tokens
from triton_omni.kv import outbox
from triton_omni.kv.store import SharedMemoryStore
from triton_omni.pipeline.stage_factory import StageFactory
from triton_omni.runtime.metrics import Metrics
from triton_omni.settings import parse_settings
from triton_omni.settings.planned import PlannedSettings

WAIT_S = 60


class Readings(Metrics):
    def __init__(self):
        self.values, self._lock = Counter(), threading.Lock()

    def record(self, metric, value=1, **labels):
        name = ":".join([metric.name.lower(), *labels.values()])
        with self._lock:
            self.values[name] = value if metric.kind == "gauge" else self.values[name] + value


class Gate:
    """Holds back the first `count` calls of a method that `chosen` picks, until `open`."""

    def __init__(self, owner, method, chosen, count):
        self.held, self.passed, self._open = 0, 0, threading.Event()
        original, lock = getattr(owner, method), threading.Lock()

        def gated(*arguments, **options):
            with lock:
                hold = self.held < count and bool(chosen(*arguments))
                self.held += hold
            if hold:
                self._open.wait()
            try:
                return original(*arguments, **options)
            finally:
                self.passed += hold

        setattr(owner, method, gated)

    def wait(self, count=1):
        wait_until(lambda: self.held >= count, WAIT_S, "an arrival at the gate")

    def open(self):
        self._open.set()


class Started:
    """A job's events, as they come."""

    def __init__(self, worker, job, take=None):
        self._take = take
        self.id, self.events, self._endings = job.id, [], queue.SimpleQueue()
        worker.submit(job, self._hear)

    def _hear(self, event):
        self.events.append(event)
        if isinstance(event, Ending):
            self._endings.put(event)

    def ending(self):
        if not self.ended:
            self._endings.get(timeout=WAIT_S)
        return self.events[-1]

    def error_text(self):
        return str(self.ending().failure.error)

    @property
    def ended(self):
        return any(isinstance(event, Ending) for event in self.events)

    @property
    def tokens(self):
        return [token for event in self.events if isinstance(event, Tokens) for token in event.ids]

    def samples(self):
        """The results of those that have finished, in that order."""
        return [event.to_result(self._take) for event in self.events if isinstance(event, Sample)]

    def result(self):
        if isinstance(ending := self.ending(), Failed):
            raise ending.failure.error
        return ending.to_result(self._take)


class Tap:
    """A stage whose jobs and events are written down."""

    def __init__(self, stage):
        self.jobs, self.events, self._stage, self.abort = [], [], stage, stage.abort

    def submit(self, job, emit):
        self.jobs.append(job)
        self._stage.submit(job, lambda event: (self.events.append(event), emit(event)))


class Rig(contextlib.ExitStack):
    def __init__(self, checkpoint, folder, resident_tokens=None, **settings):
        super().__init__()
        self.folder, self.metrics, self._ids = folder, Readings(), itertools.count()
        self.settings = parse_settings(
            {"dtype": "float32", "max_steps": 1_000_000, "timeout_ms": 2**31 - 1, **settings}
            | {"model": str(checkpoint)}
        )
        self.store, checkpoint = SharedMemoryStore(folder), open_checkpoint(self.settings)
        self._checkpoint = checkpoint
        planned = PlannedSettings.of(self.settings, resident_tokens=resident_tokens)
        factory = StageFactory(checkpoint, self.store, planned, self.metrics)
        self.ar = self.enter_context(contextlib.closing(factory.ar()))
        self.dit = self.enter_context(contextlib.closing(factory.dit()))
        self.spans, self.runner, self.pool = factory.spans, self.ar._runner, self.ar._pool
        self.pool.kv.fill_(torch.nan)  # so that reading what was never written shows
        self.stages = Stages(Tap(self.ar), Tap(self.dit), self.store)
        store_bytes = self.settings.kv_store_bytes or 1 << 30
        self.coordinator = Coordinator(
            checkpoint, self.stages, self.settings, store_bytes, self.metrics, folder
        )
        self.callback(self.coordinator.close)

    def gate(self, owner, method, chosen=lambda *_: True, count=1):
        gate = Gate(owner, method, chosen, count)
        self.callback(gate.open)
        return gate

    def text(self, ids, decoding=None, *, prefix=(), publish=False):
        """Give the AR engine a job."""
        name, key = f"job-{next(self._ids)}", self.store.open_key() if publish else None
        fields = {"prefix": prefix, "ids": tuple(ids), "decoding": decoding, "publish_key": key}
        return Started(self.ar, TextJob(id=name, request_id=name, timeout_s=3600, **fields))

    def kv(self, started):
        return self.spans.load((started.ending().ticket,))[0]

    def settle(self):
        """Return once the AR scheduler has acted on all that it has been told."""
        assert isinstance(self.text([0] * (self.pool.kv.shape[3] + 1)).ending(), Failed)

    def skip_time(self, seconds):
        """Put the AR engine's clock forward."""
        clock = engine.time.monotonic
        engine.time = types.SimpleNamespace(monotonic=lambda: clock() + seconds)
        self.callback(setattr, engine, "time", time)
        self.settle()

    def start(self, inputs, samples=1):
        """Give the coordinator a request."""
        fields = {name: value for name, value in inputs.items() if name not in ("images", "mask")}
        mask = inputs["mask"].encode() if "mask" in inputs else None
        payload = intake.make_payload(
            {**fields, "return_latent": True}, inputs.get("images", []), self.settings, mask=mask
        )
        name, payload = f"request-{next(self._ids)}", replace(payload, call=CallInfo(samples))
        job = RequestJob(id=name, request_id=name, payload=payload)
        return Started(self.coordinator, job, partial(outbox.take, self.folder))

    def upload(self, source, name="policy"):
        """Load an adapter."""
        with checked_upload(
            *read_adapter(source, None), self._checkpoint, self.settings, self.folder
        ) as upload:
            self.coordinator.adapters.change(name, upload)

    def answer(self, inputs):
        return Bytes.of(self.start(inputs).result())

    def warm_up(self):
        """Start the image worker and both stages, which on a slow CPU would use up a short deadline."""
        self.answer({**CHAT, "images": EDIT["images"], "cache_salt": "warm-up"})

    def assert_idle(self):
        held = (*IDLE_GAUGES, "requests_waiting:store", "requests_waiting:ar", "requests_waiting:dit")
        wait_until(lambda: not any(self.metrics.values[name] for name in held), what="idle gauges")
        wait_until(lambda: not self.dit._tasks, what="an idle DiT stage")
        cached = self.coordinator._cache._cache._entries.values()
        files = set(self.folder.iterdir()) - {self.folder / "adapters.json"}
        assert files == {self.store._path(each.ticket.blob.key) for each in cached}
        shares = self.settings.share_weights
        assert_only_cached(files, self.metrics.values["span_cache_bytes"], shares)


def join_transfers():
    for thread in threading.enumerate():
        if thread.name.startswith(("ar-transfer", "dit-transfer", "kv-write-back")):
            thread.join(WAIT_S)
