"""One AR engine alone, with a store, and readings of its metrics."""

import contextlib
import itertools
import os
from unittest import mock

import pytest

from tests.support import reference
from tests.support.rig import Readings, Started
from tests.support.server import wait_until
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.jobs.messages import Ending, Failed, TextJob
from triton_omni.kv.store import SharedMemoryStore
from triton_omni.pipeline.stage_factory import StageFactory
from triton_omni.settings import parse_settings

REAL_VARIABLE = "TRITON_OMNI_TEST_REAL_LIBRARIES"
REAL = bool(os.environ.get(REAL_VARIABLE))
# The library's kernel takes only bfloat16.
PLACEMENT = {"device": "cuda", "dtype": "bfloat16"} if REAL else {"device": "cpu", "dtype": "float32"}

stand_in_only = pytest.mark.skipif(REAL, reason="it steers the stand-in")


def with_habits(**habits):
    """Stand-ins that are made within the block have these habits."""
    if not habits:
        return contextlib.nullcontext()
    from tests.support.trtllm_stand_in import api

    return mock.patch.object(api.LLM, "habits", api.Habits(**habits))


class Bench(contextlib.ExitStack):
    def __init__(self, folder, engine, habits=None, checkpoint=reference.CHECKPOINT, **settings):
        super().__init__()
        self.folder, self.metrics, self.jobs, self._ids = folder, Readings(), [], itertools.count()
        self.settings = parse_settings(
            {**PLACEMENT, "ar_engine": engine, "kv_cache_tokens": 4096, **settings}
        )
        self.checkpoint, self.store = Checkpoint(checkpoint), SharedMemoryStore(folder)
        self.factory = StageFactory(self.checkpoint, self.store, self.settings, self.metrics)
        self.spans = self.factory.spans
        with with_habits(**habits or {}):
            self.engine = self.enter_context(contextlib.closing(self.factory.ar()))
        self.executor = None
        if engine == "trtllm" and not REAL:
            from tests.support.trtllm_stand_in import api

            self.executor = api.LLM.latest.executor

    def start(self, ids, decoding=None, *, prefix=(), publish=False, timeout_s=200):
        name, key = f"job-{next(self._ids)}", self.store.open_key() if publish else None
        fields = {"prefix": prefix, "ids": tuple(ids), "decoding": decoding, "publish_key": key}
        self.jobs.append(
            Started(self.engine, TextJob(id=name, request_id=name, timeout_s=timeout_s, **fields))
        )
        return self.jobs[-1]

    def finish(self, *arguments, **options):
        job = self.start(*arguments, **options)
        assert not isinstance(job.ending(), Failed), job.ending()
        return job

    def kv(self, job, prefix=()):
        return self.spans.load((*prefix, job.ending().ticket))[-1]

    def as_image(self, kv, prefix=()):
        """`prefix`, and then `kv` as a span that takes one position."""
        return (*prefix, self.spans.publish(self.store.open_key(), prefix, kv, positions=1))

    def gauges(self):
        return self.metrics.values["kv_blocks_in_use"], self.metrics.values["requests_waiting:ar"]

    def assert_idle(self):
        """Every job has ended once, nothing is held, and nothing of ours has killed the executor."""
        for job in self.jobs:
            job.ending()
        wait_until(lambda: self.gauges() == (0, 0), what="idle gauges")
        if self.executor:
            wait_until(lambda: self.executor.death or self.executor.idle, what="an idle executor")
            assert self.executor.death is None
        for job in self.jobs:
            assert [event for event in job.events if isinstance(event, Ending)] == job.events[-1:]


def error(found, expected):
    assert found.shape == expected.shape
    return float((found.float() - expected.float()).norm() / expected.float().norm())
