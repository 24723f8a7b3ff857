import sys

import pytest

from tests.support.engine_rig import REAL


@pytest.fixture(scope="module", autouse=True)
def cache_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "engine-cache"))
        yield


@pytest.fixture(scope="module")
def library():
    """Makes `tensorrt_llm` importable: the stand-in, but under `make gpu-test` the library itself."""
    if REAL:
        yield
        return
    from tests.support import trtllm_stand_in as stand_in

    with pytest.MonkeyPatch.context() as patch:
        for name, module in stand_in.modules().items():
            patch.setitem(sys.modules, name, module)
        yield
    for importer in "client", "connector":
        sys.modules.pop(f"triton_omni.ar.trtllm.{importer}", None)
        vars(sys.modules["triton_omni.ar.trtllm"]).pop(importer, None)


@pytest.fixture
def bench(shared_bench):
    """The module's own `shared_bench`, which each test must leave idle."""
    yield shared_bench
    shared_bench.assert_idle()
