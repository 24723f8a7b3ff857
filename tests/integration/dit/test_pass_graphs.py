"""Denoising steps as graphs with the markers on a second stream, against stand-ins for both."""

import gc
import threading
import weakref
from unittest import mock

import pytest
import torch

from tests.support import adapters
from tests.support.taping import Taping
from tests.support.workload import EDIT, PICTURE, THINKING_EDIT
from triton_omni import SetupError
from triton_omni.device.graphs import CudaCapture, NotCaptured
from triton_omni.device.streams import SecondStream
from triton_omni.dit.pass_graphs import PassGraphs
from triton_omni.pipeline import stage_factory

LARGEST = 3 * 16  # patches
GUIDED_THEN_NOT = {**PICTURE, "width": 32, "height": 32, "num_inference_steps": 9, "cfg_interval": [0.7, 1]}
AT_START = 2  # graphs


@pytest.fixture
def graphed(make_rig, monkeypatch):
    def start(capture, second=None, tokens=LARGEST, free=lambda: 1 << 40, **settings):
        graphs = PassGraphs(tokens, capture, SecondStream(second or capture.streams[1]), free)
        with monkeypatch.context() as patch:
            patch.setattr(stage_factory, "graph_tokens", lambda *_: tokens)
            patch.setattr(PassGraphs, "on", lambda *_: graphs)
            return make_rig(**settings)

    return start


@pytest.mark.parametrize("ahead", [0, 1], ids=["patches first", "markers first"])
def test_replayed_steps_have_the_bytes_of_launched_ones_whichever_stream_is_ahead(graphed, uncached, ahead):
    rig = graphed(taping := Taping(ahead))
    assert rig.answer(GUIDED_THEN_NOT) == uncached(GUIDED_THEN_NOT)
    assert taping.captured == AT_START + 2
    assert taping.replayed_rows[2 * AT_START :] == [2] * 4 + [1] * 2, "all but each pass's first run"
    assert min(taping.work_by_stream) > 50

    requests = [{**each, "num_inference_steps": 6} for each in (PICTURE, EDIT, THINKING_EDIT)]
    requests.append({**GUIDED_THEN_NOT, "step_cache": 0.3, "num_inference_steps": 20})
    for inputs, started in [(inputs, rig.start(inputs)) for inputs in requests]:
        assert started.result().latent.tobytes() == uncached(inputs).latent


def test_a_pass_over_the_budget_is_not_captured(graphed, uncached):
    rig = graphed(taping := Taping(), tokens=7)
    assert rig.answer(GUIDED_THEN_NOT) == uncached(GUIDED_THEN_NOT)
    assert taping.replayed_rows[2 * AT_START :] == [1] * 2


def test_a_graph_keeps_its_jobs_adapter(graphed, make_rig, small_checkpoint, tmp_path):
    settings = {"lora": f"style={adapters.Trained(small_checkpoint).save(tmp_path)}"}
    rig, plain = graphed(taping := Taping(), **settings), make_rig(**settings)
    assert taping.captured == AT_START + 1
    requests = [GUIDED_THEN_NOT, *({**GUIDED_THEN_NOT, "lora": "style", "lora_scale": s} for s in (0.5, 1))]
    expected = [plain.answer(inputs) for inputs in requests]
    assert [rig.answer(inputs) for inputs in requests] == expected
    assert len(set(expected)) == 3


@pytest.mark.parametrize("ahead", [0, 1])
def test_streams_that_do_not_meet_are_found_at_start(graphed, uncached, monkeypatch, caplog, ahead):
    monkeypatch.setattr(SecondStream, "meet", lambda _: None)
    rig = graphed(taping := Taping(ahead))
    assert "without CUDA graphs, as a replayed one differed" in caplog.text
    assert rig.answer(GUIDED_THEN_NOT) == uncached(GUIDED_THEN_NOT)
    assert taping.captured == 1


def failing(error, after):
    def capture(work):
        if taping.captured == after:
            raise error
        return taping(work)

    return capture, (taping := Taping()).streams[1]


@pytest.mark.parametrize("after", [0, AT_START], ids=["at start", "in a request"])
def test_a_failed_capture_that_ends_in_good_order_fails_nothing(graphed, uncached, caplog, after):
    rig = graphed(*failing(NotCaptured("it ran out of memory; some advice"), after))
    assert rig.answer(GUIDED_THEN_NOT) == uncached(GUIDED_THEN_NOT)
    assert caplog.messages == ["denoising steps run without CUDA graphs, as it ran out of memory"]


def test_nothing_is_captured_while_the_device_is_full_nor_ever_if_it_was_at_start(graphed, uncached, caplog):
    free = [1 << 40]
    checked = graphed(taping := Taping(), free=lambda: free[0])
    free[0] = 1 << 20
    unchecked = graphed(never := Taping(), free=lambda: free[0])
    assert "too little free memory" in caplog.text
    assert checked.answer(GUIDED_THEN_NOT) == uncached(GUIDED_THEN_NOT)
    assert taping.captured == AT_START
    free[0] = 1 << 40
    assert checked.answer(GUIDED_THEN_NOT) == unchecked.answer(GUIDED_THEN_NOT)
    assert (taping.captured, never.captured) == (AT_START + 2, 0)


def test_a_failed_capture_stops_the_start_or_later_counts_as_a_crash(graphed, uncached, monkeypatch):
    error, crashes = SetupError("a CUDA graph could not be captured"), []
    with pytest.raises(SetupError, match="could not be captured"):
        graphed(*failing(error, 0))
    monkeypatch.setattr(threading, "excepthook", crashes.append)
    rig = graphed(*failing(error, AT_START))
    assert rig.start(GUIDED_THEN_NOT).error_text() == f"stage_failed: dit: SetupError: {error}"
    assert [crash.exc_value for crash in crashes] == [error]
    assert rig.answer(GUIDED_THEN_NOT) == uncached(GUIDED_THEN_NOT)


def capture_with(graph):
    return mock.patch.multiple(torch.cuda, CUDAGraph=graph, stream=mock.MagicMock(), graph_pool_handle=tuple)


@pytest.mark.parametrize(
    ("in_work", "at_the_end", "kind"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), None, NotCaptured),
        (RuntimeError("no cuDNN plan"), None, NotCaptured),
        (None, RuntimeError("CUDA error: out of memory"), NotCaptured),
        (RuntimeError("not permitted when stream is capturing"), RuntimeError("invalidated"), SetupError),
    ],
)
def test_only_a_capture_that_cannot_be_ended_is_fatal(in_work, at_the_end, kind):
    graph = mock.Mock(capture_end=mock.Mock(side_effect=at_the_end))
    with capture_with(lambda: graph), pytest.raises(SetupError, match=str(in_work or at_the_end)) as raised:
        CudaCapture()(mock.Mock(side_effect=in_work))
    assert (raised.type, gc.isenabled()) == (kind, True)


def test_no_graph_is_destroyed_during_a_capture_and_an_unused_one_after_the_next():
    graphs, alive = [], []

    class Graph:
        def capture_begin(self, *arguments, **options):
            graphs.append(weakref.ref(self))

        def capture_end(self):
            alive.append([graph() is not None for graph in graphs])

    with capture_with(Graph):
        capture = CudaCapture()
        replays = [capture(lambda: None), capture(lambda: None)]
        replays.pop()
        capture(lambda: alive.append(gc.isenabled()))
    assert alive[-2:] == [False, [True, True, True]]
    assert [graph() is not None for graph in graphs] == [True, False, True]
