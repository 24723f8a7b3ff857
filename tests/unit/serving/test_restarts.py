"""The supervisor's loop, around a stand-in for Triton's process that does as it is told."""

import itertools
import threading
from unittest import mock

import psutil
import pytest

from tests.support.footprint import entries
from tests.support.server import Ports, wait_until
from triton_omni.api.errors import SetupError
from triton_omni.serving.launcher import restarts, supervisor
from triton_omni.settings import Settings
from triton_omni.settings.planned import PlannedSettings

FAULTS = [SetupError("/dev/shm is full"), OSError(24, "Too many open files"), RuntimeError(), MemoryError()]


class Stop(threading.Event):
    """No wait takes any time. The signal comes during the last one."""

    def __init__(self, waits):
        super().__init__()
        self.delays, self._waits = [], waits

    def wait(self, timeout=None):
        self.delays.append(timeout)
        if len(self.delays) == self._waits:
            self.set()
        return self.is_set()


@pytest.fixture
def serve(monkeypatch):
    def run(outcomes, stop, engine_has_passed=False, **planned):
        """A start raises its outcome, or else works until Triton dies. Return the settings and folders."""
        starts, outcomes = [], iter(outcomes)

        def start(settings, folder, flags):
            starts.append((settings, folder.path))
            server = mock.Mock()
            server.wait_until_ready.side_effect = next(outcomes)
            server.watchdog.watch.return_value = "tritonserver"
            server.watchdog.engine_has_passed = engine_has_passed
            return server

        monkeypatch.setattr(supervisor, "TritonProcess", start)
        monkeypatch.setattr(supervisor, "raise_descriptor_limit", lambda: None)
        ports = Ports.free().as_settings()
        supervisor.serve(PlannedSettings.of(Settings(**ports), **planned), (), stop)
        return starts

    return run


def test_any_fault_of_a_restart_is_waited_out_with_the_same_engine_and_nothing_leaks(serve):
    stop, descriptors = Stop(waits=50), psutil.Process().num_fds()
    outcomes = itertools.chain([None, *FAULTS[:2], None], itertools.cycle(FAULTS))
    starts = serve(outcomes, stop, ar_engine="trtllm", fallback=Settings())
    assert stop.delays == [1, 2, 1, 2, 4, 8, 16] + [30] * 43
    assert [settings.ar_engine for settings, _ in starts] == ["trtllm"] * 52
    assert not any(entries(folder) for _, folder in starts)
    assert psutil.Process().num_fds() <= descriptors


@pytest.mark.parametrize("has_passed", [True, False])
def test_an_engine_that_a_replica_has_agreed_with_cannot_fall_back_after_a_restart(serve, has_passed):
    starts = serve([None, FAULTS[0]], Stop(waits=1), has_passed, ar_engine="trtllm", fallback=Settings())
    assert [settings.fallback is None for settings, _ in starts] == [False, has_passed]


@pytest.mark.parametrize("fault", FAULTS[:2], ids=repr)
def test_a_first_start_that_fails_is_final(serve, fault):
    with pytest.raises(SetupError, match=str(fault.args[-1])):
        serve([fault], Stop(waits=1))


def test_a_replica_whose_first_start_fails_is_reported_and_the_others_are_stopped(monkeypatch):
    sound = mock.Mock(**{"watchdog.watch.side_effect": lambda stop: stop.wait() and None})
    has_started = threading.Event()

    def start(settings, folder, replica):
        if replica == 0:
            has_started.set()
            return sound
        has_started.wait()
        raise FAULTS[0]

    monkeypatch.setattr(restarts, "TritonProcess", start)
    replicas = restarts.keep_replicas(Settings(dit_device=("cpu", "cpu")), folder=None)
    with pytest.raises(SetupError, match="is full"), replicas as check:
        wait_until(check)
    sound.close.assert_called_once()
