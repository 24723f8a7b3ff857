"""Which process is blamed. Each model is a sleeping process and a control socket."""

import contextlib
import threading
from types import SimpleNamespace

import psutil
import pytest

from triton_omni.api.names import PARTS
from triton_omni.rpc.control import ControlServer, Status
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.serving.launcher import watchdog
from triton_omni.serving.launcher.watchdog import Watchdog
from triton_omni.settings import Settings

EVERYBODY = ("tritonserver", *PARTS)


@pytest.fixture
def blamed(monkeypatch):
    for name in "_WATCH_S", "_STOPPED_S", "_TOGETHER_S":
        monkeypatch.setattr(watchdog, name, 0.02)

    def watch(stopped=None, killed=None, silent=(), lost=(), **settings):
        """The `lost` stages do not answer the coordinator, and the `silent` models do not answer us."""
        with contextlib.ExitStack() as cleanup:
            folder, processes = cleanup.enter_context(contextlib.closing(RunFolder())), {}
            for part in EVERYBODY:
                processes[part] = cleanup.enter_context(psutil.Popen(["sleep", "60"]))
                cleanup.callback(processes[part].kill)
            for part in PARTS:
                (folder.path / f"model-{part}.pid").write_text(str(processes[part].pid))
                if part not in silent:
                    status = Status(False, lost if part == "coordinator" else ())
                    cleanup.callback(ControlServer(folder.control_socket(part), lambda _, s=status: s).close)
            if stopped:
                processes[stopped].suspend()
            if killed:
                processes[killed].kill()
            triton, give_up = processes["tritonserver"], threading.Event()
            cleanup.callback((timer := threading.Timer(20, give_up.set)).cancel)
            timer.start()
            dog = Watchdog(Settings(**settings), folder, None, triton, lambda: watchdog.is_dead(triton))
            return dog.watch(give_up)

    return watch


@pytest.mark.parametrize("part", EVERYBODY)
def test_a_process_that_is_killed_or_stopped_is_named(blamed, part):
    assert blamed(killed=part) == part
    assert blamed(stopped=part) == part


@pytest.mark.parametrize(
    ("symptoms", "culprit"),
    [
        ({"silent": ["stream"]}, "stream"),
        ({"silent": ["coordinator"]}, "coordinator"),
        ({"lost": ("dit",)}, "dit"),
        ({"lost": ("ar", "dit")}, "tritonserver"),
        ({"lost": ("ar", "dit"), "silent": ["ar", "dit"]}, "ar"),
        ({"lost": ("dit",), "silent": ["ar", "dit"], "share_weights": True}, "ar"),
        ({"lost": ("dit",), "silent": ["dit"], "share_weights": True}, "dit"),
    ],
    ids=str,
)
def test_a_process_that_hangs_is_told_from_those_that_wait_for_it(blamed, symptoms, culprit):
    assert blamed(**symptoms) == culprit


@pytest.mark.parametrize(
    ("stubs", "cpu_share", "first_alarm_s"),
    [
        pytest.param(lambda now: [1, 2], 0.001, 30, id="all loaded"),
        pytest.param(lambda now: [1, 2, 3] if now <= 100 else [1, 2], 0, 130, id="one loads long, and fails"),
        pytest.param(lambda now: [1, 2, 3], 0, None, id="one still loads"),
        pytest.param(lambda now: [], 0, None, id="none has been started"),
        pytest.param(lambda now: [1, 2], 0.05, None, id="Triton is at work"),
    ],
)
def test_a_start_has_stalled_only_when_nothing_is_loading(monkeypatch, stubs, cpu_share, first_alarm_s):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(watchdog, "time", clock)
    triton = SimpleNamespace(cpu_times=lambda: (clock.now * cpu_share, 0))

    def has_stalled(now):
        clock.now = now
        return dog.start_has_stalled(SimpleNamespace(pid=pid) for pid in stubs(now))

    with contextlib.closing(RunFolder()) as folder:
        for pid, part in enumerate(["stream", "ar"], 1):
            (folder.path / f"model-{part}.pid").write_text(str(pid))
        dog = Watchdog(Settings(), folder, None, triton, lambda: False)
        assert next(filter(has_stalled, range(600)), None) == first_alarm_s
