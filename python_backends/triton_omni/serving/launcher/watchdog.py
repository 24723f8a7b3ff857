"""Finds which of a server's processes has died or frozen. Triton itself would never notice."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

import psutil

from triton_omni.api.errors import SetupError
from triton_omni.api.names import PARTS
from triton_omni.rpc.control import Instruction, Status, instruct
from triton_omni.runtime.metrics import BufferedMetrics
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.serving.common.loaded_models import LoadedModels
from triton_omni.settings import Settings
from triton_omni.settings.placement import ReplicaPlace, inner_stages, shares_a_process
from triton_omni.settings.planned import PlannedSettings

_log = logging.getLogger(__name__)

TRITON = "tritonserver"

_WATCH_S = 0.25
_SILENT_CHECKS = 5  # at two seconds each
_STOPPED_S = 8  # under the 10 s after which a model blames the one that it was calling
_STALLED_S, _IDLE_CPU_S = 30, 0.5
_TOGETHER_S = 1  # two stages that fall silent at the same moment are reported lost within this time


class Watchdog:
    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        replica: ReplicaPlace | None,
        triton: psutil.Process,
        has_exited: Callable[[], bool],
    ) -> None:
        self._settings, self._folder, self._replica = settings, folder, replica
        self._triton, self._has_exited = triton, has_exited
        if replica:
            self._controlled = ["dit"]
        else:
            self._controlled = ["coordinator"] if settings.runs("coordinator") else inner_stages(settings)
        self._loaded = LoadedModels((replica or folder).path)
        self.models: dict[str, psutil.Process] = {}  # `dead_part` updates these
        self.engine_has_passed = False
        self._stopped_since: dict[str, float] = {}
        self._last_progress = time.monotonic(), 0.0  # when, and Triton's CPU time by then

    def instruct(self, instruction: Instruction, model: str | None = None) -> Status | None:
        """Instruct `model`, or else the models that hold requests or jobs. Return None if one is silent."""
        models = list(filter(self._loaded.pid, [model] if model else self._controlled))
        answers = [status for name in models if (status := self._ask(name, instruction))]
        if len(answers) < len(models):
            return None
        return Status(any(status.busy for status in answers), ())

    def report(self, metrics: BufferedMetrics) -> Status | None:
        """Have a model add our counts to Triton's metrics."""
        model = self._controlled[0]
        return self._ask(model, Instruction(counts=metrics.take())) if self._loaded.pid(model) else None

    def watch(self, stop: threading.Event, metrics: BufferedMetrics | None = None) -> str | None:
        """Return the name of the first process that dies or falls silent, or None once `stop` is set.

        Raise `SetupError` if an engine that has a fallback fails its self-check with another host.
        """
        others = (
            ["preprocess", "postprocess", "stream", "adapters"] if "coordinator" in self._controlled else []
        )
        silent, was_blind = dict.fromkeys([*self._controlled, *others], 0), False
        while not stop.wait(_WATCH_S):
            try:
                if part := self.dead_part() or self.stopped({TRITON: self._triton, **self.models}):
                    return part
                if part := self._silent_part(silent, metrics):
                    return TRITON if _is_stopped(self._triton) else part
                was_blind = False
            except OSError as error:  # such as no descriptors, which says nothing about the server
                if not was_blind:
                    _log.warning("cannot watch the server for now: %s", error)
                silent, was_blind = dict.fromkeys(silent, 0), True
        return None

    def dead_part(self) -> str | None:
        if self._has_exited():
            return TRITON
        for part in PARTS:
            if pid := self._loaded.pid(part):
                with suppress(psutil.NoSuchProcess):
                    if part not in self.models or self.models[part].pid != pid:
                        self.models[part] = psutil.Process(pid)
                    if not is_dead(self.models[part]):
                        continue
                if self._loaded.pid(part) == pid:  # or it has been unloaded this very moment
                    return part
        return None

    def stopped(self, processes: Mapping[str, psutil.Process]) -> str | None:
        """Name a process that a signal or a debugger has stopped for too long. Call this repeatedly."""
        now = time.monotonic()
        self._stopped_since = {
            name: self._stopped_since.get(name, now) for name, each in processes.items() if _is_stopped(each)
        }
        return next((name for name, since in self._stopped_since.items() if now - since >= _STOPPED_S), None)

    def start_has_stalled(self, stubs: Iterable[psutil.Process]) -> bool:
        """Return whether Triton has long been idle although no model is still loading. Call this repeatedly.

        Triton starts 32 threads for a model that has loaded. If only some start, it waits for them for ever.
        """
        now, cpu_s = time.monotonic(), sum(self._triton.cpu_times()[:2])
        since, cpu_then_s = self._last_progress
        pids = {stub.pid for stub in stubs}
        if not pids or pids - set(map(self._loaded.pid, PARTS)) or cpu_s - cpu_then_s > _IDLE_CPU_S:
            self._last_progress = now, cpu_s
            return False
        return now - since >= _STALLED_S

    def _silent_part(self, silent: dict[str, int], metrics: BufferedMetrics | None) -> str | None:
        for model in silent:
            if not self._loaded.pid(model):  # unloaded through Triton's model control
                silent[model] = 0
                continue
            if metrics and model == self._controlled[0]:
                status = self.report(metrics)
            else:
                status = self._ask(model, Instruction())
            if status and status.engine_has_passed:
                self.engine_has_passed = True
            if status and status.engine_failure and PlannedSettings.of(self._settings).fallback:
                raise SetupError(status.engine_failure)
            if status and status.lost_stages:
                return self._culprit(status.lost_stages[0], model)
            silent[model] = 0 if status else silent[model] + 1
            if silent[model] >= _SILENT_CHECKS:
                return model
        return None

    def _culprit(self, stage: str, caller: str) -> str:
        """Name the process at fault when `caller` has lost `stage`: Triton or a model on the call's way."""
        for part in ["ar", stage] if shares_a_process(self._settings) and stage == "dit" else [stage]:
            if not self._ask(part, Instruction()):
                return part
        time.sleep(_TOGETHER_S)
        status = self._ask(caller, Instruction())
        # Both stages answer us, and neither answers through Triton.
        return TRITON if status and len(status.lost_stages) > 1 else stage

    def _ask(self, model: str, instruction: Instruction) -> Status | None:
        name = self._replica.label if self._replica else model
        return instruct(self._folder.control_socket(name), instruction)


def is_dead(process: psutil.Process) -> bool:
    try:
        # A zombie whose other threads are still exiting still holds its files.
        return not process.is_running() or (
            process.status() == psutil.STATUS_ZOMBIE and process.num_threads() < 2
        )
    except psutil.NoSuchProcess:
        return True


def _is_stopped(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False
