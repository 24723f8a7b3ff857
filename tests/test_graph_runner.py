"""The GPU's way of running AR steps, on a CPU, against the CPU's own. Unwritten KV is NaN."""

import logging

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import stepping
from triton_omni.ar.pytorch import padded_rows
from triton_omni.ar.pytorch.messages import Piece
from triton_omni.ar.pytorch.runner import GraphRunner, Runner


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
    def __init__(self, fail_at=None):
        self.results, self.attempts, self._fail_at = [], 0, fail_at

    def __call__(self, work):
        self.attempts += 1
        work()
        if self.attempts == self._fail_at:
            raise RuntimeError("operation not permitted when stream is capturing")
        with Tape() as tape:
            self.results.append(result := work())

        def replay():
            for shared in self.results:  # graphs share their memory
                shared.fill_(torch.nan)
            tape.replay()

        return replay, result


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
    assert [len(result) for result in taping.results] == [1, 8, 4, 4, 1], "each shape is captured once"


def test_a_step_that_takes_several_batches(check, monkeypatch):
    monkeypatch.setattr(padded_rows, "_GATHERED_SLOTS", 512)
    check(taping := Taping())
    assert max(map(len, taping.results)) == 2


def test_a_failed_capture_is_warned_of_once_and_changes_nothing(check, caplog):
    with caplog.at_level(logging.WARNING):
        check(taping := Taping(fail_at=2))
    assert taping.attempts == 2
    assert caplog.text.count("without CUDA graphs") == 1


def test_one_long_row_does_not_pad_all_the_short_ones():
    pieces = [Piece(str(n), (0,) * 2048, 32_000 if n == 30 else n, 0, (), None, 0) for n in range(64)]
    tables = [padded_rows.block_table(padded_rows.padded(batch)) for batch in padded_rows.split(pieces)]
    assert [tuple(table.shape) for table in tables] == [(8, 2048), (64, 16)]


def test_no_step_reads_from_the_device(small_checkpoint):
    """A meta tensor has no values, so `item`, `tolist` and a test of its truth all fail."""
    model, pool = stepping.model_and_pool(small_checkpoint, "meta")
    runner = GraphRunner(model, pool, lambda work: (work, work()))
    assert [len(runner.run(step).wait()) for step in stepping.steps()[:3]] == [0, 5, 5]
