"""The GPU's way of running AR steps, on a CPU, against the CPU's own. Unwritten KV is NaN."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import stepping
from triton_omni.ar.pytorch import batch_shapes
from triton_omni.ar.pytorch.batch_shapes import BatchShapes
from triton_omni.ar.pytorch.messages import ScheduledChunk
from triton_omni.ar.pytorch.runner import GraphRunner, Runner
from triton_omni.kv.graphs import eagerly


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it repeats operations on the same memory, without the Python around them."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        assert operation is not torch.ops.aten.lift_fresh.default, "a graph cannot copy from the host"
        assert operation is not torch.ops.aten._local_scalar_dense.default, "nor read the device"
        result = operation(*arguments, **options or {})
        self._calls.append((operation, arguments, options or {}, result))
        return result

    def replay(self):
        for operation, arguments, options, result in self._calls:
            for old, new in zip(
                tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True
            ):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Taping:
    def __init__(self):
        self.captured, self.replayed_rows = 0, []

    def __call__(self, work):
        self.captured += 1
        with Tape() as tape:
            result = work()

        def replay():
            result.fill_(torch.nan)
            tape.replay()
            self.replayed_rows.append(len(result))
            return result.clone()

        return replay


@pytest.fixture(scope="module")
def expected(small_checkpoint):
    model, pool = stepping.model_and_pool(small_checkpoint, "cpu")
    return stepping.outcome(Runner(model, pool), model, pool, stepping.steps())


@pytest.fixture
def check(small_checkpoint, expected):
    def run(capture):
        model, pool = stepping.model_and_pool(small_checkpoint, "cpu")
        found = stepping.outcome(GraphRunner(model, pool, capture), model, pool, stepping.steps())
        assert found[0] == expected[0]
        stepping.assert_same_numbers(found, expected, 1e-5)

    return run


def test_replayed_padded_batches_match_separate_rows(check):
    check(taping := Taping())
    assert taping.replayed_rows == [1, 8, 8, 4, 4, 4, 1, 4]
    assert taping.captured == 14, "seven counts of rows and two widths, all at the start"


def test_a_step_that_takes_several_batches(check, monkeypatch):
    monkeypatch.setattr(batch_shapes, "_GATHERED_SLOTS", 640)
    check(taping := Taping())
    assert max(taping.replayed_rows) == 2


def test_without_graphs_the_same_batches_run_eagerly(check):
    check(eagerly)


def test_a_dropped_runner_frees_the_model_at_once(small_checkpoint):
    model, pool = stepping.model_and_pool(small_checkpoint, "cpu")
    runner = weakref.ref(GraphRunner(model, pool, eagerly))
    assert runner() is None


def test_a_steps_chunks_share_one_pass(small_checkpoint):
    model, pool = stepping.model_and_pool(small_checkpoint, "cpu")
    runner, rows = GraphRunner(model, pool, eagerly), []
    with model.embed_tokens.register_forward_hook(lambda _, inputs, output: rows.append(len(output))):
        for step in stepping.steps()[:2]:
            runner.run(step)
    assert rows == [20, 234 + 15 + 40 + 7, 1]


@pytest.mark.parametrize(
    ("gathers", "shapes"), [(True, [(8, 2048), (64, 32)]), (False, [(64, 4096)])], ids=["gathered", "paged"]
)
def test_one_long_row_does_not_pad_all_the_short_ones(gathers, shapes):
    chunks = [
        ScheduledChunk(str(n), (0,) * 2048, 32_000 if n == 30 else n, 0, (), None, 0) for n in range(64)
    ]
    assert [shape for _, shape in BatchShapes(4096, gathers).split(chunks)] == shapes


def test_no_step_reads_from_the_device(small_checkpoint):
    """A meta tensor has no values, so `item`, `tolist` and a test of its truth all fail."""
    model, pool = stepping.model_and_pool(small_checkpoint, "meta")
    runner = GraphRunner(model, pool, eagerly)
    assert [len(runner.run(step).wait()) for step in stepping.steps()[:3]] == [0, 5, 5]
