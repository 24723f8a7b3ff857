"""Which process is blamed. Each model is a sleeping process and a control socket."""

import contextlib
import threading

import psutil
import pytest

from triton_omni.api.names import PARTS
from triton_omni.rpc.control import ControlServer, Status
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.runtime.settings import Settings
from triton_omni.serving.launcher import watchdog
from triton_omni.serving.launcher.watchdog import Watchdog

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
