import contextlib
import gc
import os

# Before torch is imported. The models are tiny, and two workers' spinning threads would fight over the cores.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # for the tests that ask for more threads
    gc.disable()  # until the tests are collected, as imports make many objects and little garbage

import torch

# Before the triton wheel is imported, which transformers does too.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

import pytest
from hypothesis import HealthCheck, settings

from tests.support import reference, small, workload
from tests.support.calls import Bytes
from tests.support.plain import PlainBagel
from tests.support.rig import Rig
from tests.support.scheduling import group_tests
from tests.support.server import Server
from triton_omni import Pipeline
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.loading.writer import write_random_checkpoint
from triton_omni.export.graphs import write_graphs

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # pytest-xdist reads the groups in this hook too
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        group_tests(items)


def pytest_collection_finish():
    gc.freeze()  # later collections skip what the imports made
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def cache_outside_the_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def small_checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints") / 'naïve "模型" v1.0'  # any folder name must work
    write_random_checkpoint(folder, small.CONFIG, reference.CHECKPOINT / "tokenizer.json")
    return folder


@pytest.fixture(scope="session")
def small_server(small_checkpoint):
    """A server takes seconds to start, so tests that neither kill nor reconfigure one share this."""
    with Server("--model", small_checkpoint, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="session")
def small_pipeline(small_checkpoint):
    with Pipeline(small_checkpoint, dtype="float32") as pipeline:
        yield pipeline


@pytest.fixture
def make_rig(small_checkpoint, tmp_path_factory):
    with contextlib.ExitStack() as rigs:
        yield lambda checkpoint=small_checkpoint, **settings: rigs.enter_context(
            Rig(checkpoint, tmp_path_factory.mktemp("store"), **settings)
        )


@pytest.fixture
def rig(make_rig):
    return make_rig()


@pytest.fixture(scope="session")
def trigger(small_pipeline):
    return workload.early_trigger(small_pipeline.generate)


@pytest.fixture(scope="session")
def graphs(tmp_path_factory):
    """The reference checkpoint's graphs, in a folder for each dtype."""
    folder = tmp_path_factory.mktemp("graphs")
    for dtype in ("float32", "bfloat16"):
        write_graphs(Checkpoint(reference.CHECKPOINT), folder / dtype, dtype)
    return folder


@pytest.fixture(scope="module")
def plain(small_checkpoint):
    return PlainBagel(small_checkpoint)


@pytest.fixture(scope="module")
def uncached(small_checkpoint):
    with Pipeline(small_checkpoint, dtype="float32", span_cache_bytes=0) as pipeline:
        yield lambda inputs: Bytes.of(pipeline.generate(**inputs, return_latent=True))
