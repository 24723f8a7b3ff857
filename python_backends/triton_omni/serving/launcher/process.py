"""One `tritonserver` process, from its start until nothing of it is left."""

import ctypes
import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress

import psutil

from triton_omni.api.errors import SetupError
from triton_omni.api.names import PARTS
from triton_omni.kv.opening import store_budget
from triton_omni.pipeline.memory.devices import gpu_count
from triton_omni.pipeline.memory.planned import PlannedSettings
from triton_omni.rpc.control import Instruction, Status, instruct
from triton_omni.runtime.loaded_models import LoadedModels
from triton_omni.runtime.metrics import BufferedMetrics
from triton_omni.runtime.placement import REPLICA_VARIABLE, ReplicaPlace, inner_stages
from triton_omni.runtime.run_folder import ENVIRONMENT_VARIABLE, RunFolder
from triton_omni.runtime.settings import CLUSTER_KEY_VARIABLE, Settings
from triton_omni.runtime.threads import spawn
from triton_omni.serving.launcher import repository
from triton_omni.serving.launcher.installation import find_tritonserver

TICK_S = 0.05

_PR_SET_PDEATHSIG = 1
_LEAST_FREE_BYTES = 16 << 20  # each model's region starts at a megabyte and grows
_HELD_LINES = 2000
_WATCH_S = 0.25
_SILENT_CHECKS = 5  # at two seconds each


class TritonProcess:
    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        extra_flags: Sequence[str] = (),
        replica: int | None = None,
    ) -> None:
        """Start this host's main server, or that of a `replica`.

        It is killed when the calling thread ends, so call from one that lasts.
        """
        self._folder, self._replica = folder, None if replica is None else ReplicaPlace(folder, replica)
        self._has_fallback = PlannedSettings.of(settings).fallback is not None
        with ExitStack() as cleanup:
            if self._replica:
                cleanup.callback(_remove_files, self._replica)
                self._controlled = [self._replica.label]
            elif settings.runs("coordinator"):
                store_budget(settings, self._folder)
                self._controlled = ["coordinator"]
            else:
                self._controlled = inner_stages(settings)
            if self._folder.free_bytes() < _LEAST_FREE_BYTES:
                raise SetupError("/dev/shm is full; free or enlarge it (docker run --shm-size)")
            hangup_pipe, our_end = os.pipe()
            cleanup.callback(os.close, hangup_pipe)
            cleanup.callback(os.close, our_end)
            self._process = self._spawn(settings, extra_flags, hangup_pipe)
            _kill_group_on_hangup(hangup_pipe, self._process.pid)
            self._cleanup = cleanup.pop_all()
        self._loaded = LoadedModels((self._replica or folder).path)
        self._models: dict[str, psutil.Process] = {}  # as `dead_part` last found them
        self._log_lock = threading.Lock()
        self._held_log: deque[bytes] | None = deque(maxlen=_HELD_LINES)
        self._log_reader = spawn("triton-log", self._read_log)

    def _spawn(
        self, settings: Settings, extra_flags: Sequence[str], hangup_pipe: int
    ) -> subprocess.Popen[bytes]:
        home = self._replica or self._folder
        installation = find_tritonserver(home.path)
        repository.render(settings, home.path / "models", replica=bool(self._replica))
        environment = {**installation.environment, ENVIRONMENT_VARIABLE: self._folder.id}
        environment[REPLICA_VARIABLE] = str(self._replica.index) if self._replica else ""
        if settings.cluster_key:
            environment[CLUSTER_KEY_VARIABLE] = settings.cluster_key.get_secret_value()
        if self._replica:
            address = f"--grpc-address={self._replica.grpc_host}", f"--grpc-port={self._replica.PORT}"
            extra_flags = [*address, "--allow-http=false", "--allow-metrics=false"]
        flags = [
            *repository.triton_flags(settings, home.path / "models"),
            f"--backend-config=python,shm-region-prefix-name={home.region_prefix}",
            "--exit-timeout-secs=10",  # for unloading; the requests have been drained by then
            "--model-load-thread-count=7",  # all at once
            *installation.flags_without_pools(gpu_count()),
        ]
        body = 2 * settings.max_images * settings.max_image_bytes + 32 * settings.max_text_bytes
        if installation.has_flag("--http-max-input-size"):  # newer servers stop at 64 MB, below our limits
            flags.append(f"--http-max-input-size={body}")
        prctl, stack = ctypes.CDLL(None).prctl, _stack_limits(body)

        def before_exec() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            resource.setrlimit(resource.RLIMIT_STACK, stack)

        return subprocess.Popen(
            [*installation.command, *flags, *extra_flags],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=[hangup_pipe],
            start_new_session=True,  # so Ctrl-C reaches us alone, and we drain first
            preexec_fn=before_exec,
        )

    def wait_until_ready(self, give_up: threading.Event) -> bool:
        """Triton listens once every model has loaded. Return False if `give_up` came first."""
        server, report = psutil.Process(self._process.pid), (self._replica or self._folder).startup_error
        while not give_up.wait(TICK_S):
            if report.exists() and (error := report.read_bytes()):
                raise SetupError(error.decode(errors="replace"))
            with suppress(psutil.Error):
                if self._is_listening(server):
                    self.dead_part()
                    return not give_up.wait(2 * TICK_S)  # it opens its ports one after the other
                # Triton waits for ever for a model whose process died before it said anything.
                died = [stub for stub in server.children() if _is_dead(stub) and _stays_dead(stub)]
                if (died or self._has_exited()) and not report.exists():
                    self.close()
                    self.show_log()
                    raise SetupError(
                        "tritonserver or one of its models ended while starting; its log is above"
                    )
        return False

    def _is_listening(self, server: psutil.Process) -> bool:
        if self._replica:
            return self._replica.socket.exists()
        return any(socket.status == psutil.CONN_LISTEN for socket in server.net_connections())

    def show_log(self, *, past: bool = True) -> None:
        """Until now the log was held back, so that a start that fails for a known reason is one line."""
        with self._log_lock:
            held, self._held_log = self._held_log or (), None
            _write(b"".join(held if past else ()))

    def instruct(self, instruction: Instruction, model: str | None = None) -> Status | None:
        """Tell `model`, or else those that hold requests or jobs. None means that one does not answer."""
        models = list(filter(self._is_loaded, [model] if model else self._controlled))
        answers = [status for name in models if (status := self._ask(name, instruction))]
        if len(answers) < len(models):
            return None
        return Status(any(status.busy for status in answers), ())

    def _is_loaded(self, model: str) -> bool:
        return self._loaded.pid("dit" if self._replica else model) is not None

    def _ask(self, model: str, instruction: Instruction) -> Status | None:
        return instruct(self._folder.control_socket(model), instruction)

    def watch(self, stop: threading.Event, metrics: BufferedMetrics | None = None) -> str | None:
        """Return the name of the first part that dies or falls silent, or None once `stop` is set.

        If an engine that has a fallback fails its self-check with another host, raise that.
        """
        others = ["preprocess", "postprocess", "stream"] if "coordinator" in self._controlled else []
        silent = dict.fromkeys([*self._controlled, *others], 0)
        while not stop.wait(_WATCH_S):
            if dead := self.dead_part():
                return dead
            for model in silent:
                if not self._is_loaded(model):  # through Triton's model control
                    silent[model] = 0
                    continue
                counts = metrics.take() if metrics and model == "coordinator" else ()
                status = self._ask(model, Instruction(counts=counts))
                if status and status.engine_failure and self._has_fallback:
                    raise SetupError(status.engine_failure)
                if status and status.lost_stages:
                    return status.lost_stages[0]
                silent[model] = 0 if status else silent[model] + 1
                if silent[model] >= _SILENT_CHECKS:
                    return model
        return None

    def dead_part(self) -> str | None:
        """The name of a process that has died, which Triton itself would never notice."""
        if self._has_exited():
            return "tritonserver"
        for part in PARTS:
            if pid := self._loaded.pid(part):
                with suppress(psutil.NoSuchProcess):
                    if part not in self._models or self._models[part].pid != pid:
                        self._models[part] = psutil.Process(pid)
                    if not _is_dead(self._models[part]):
                        continue
                if self._loaded.pid(part) == pid:  # or it has been unloaded this very moment
                    return part
        return None

    def close(self, grace_s: float = 0) -> None:
        """Let Triton send what it has, then end every process of it and remove what they leave."""
        if self._process.returncode is not None:
            return
        family = psutil.Process(self._process.pid).children(recursive=True) + list(self._models.values())
        os.kill(self._process.pid, signal.SIGTERM)
        deadline = time.monotonic() + grace_s
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(TICK_S)
        os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        deadline = time.monotonic() + 30  # freeing tens of gigabytes takes a while
        while not all(map(_is_dead, family)) and time.monotonic() < deadline:
            time.sleep(TICK_S)
        self._log_reader.join(1)
        self._cleanup.close()

    def _has_exited(self) -> bool:
        # Not reaped before `close`, so that its id cannot pass to a process that is not ours.
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def _read_log(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for line in lines:
                with self._log_lock:
                    if self._held_log is None:
                        _write(line)
                    else:
                        self._held_log.append(line)


def _kill_group_on_hangup(pipe: int, group: int) -> None:
    """Have the kernel kill Triton's models too if we are killed.

    One that is sending a response to its dead server waits with the GIL held, and cannot end itself.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _remove_files(replica: ReplicaPlace) -> None:
    """The run folder lives on, and so would these."""
    shutil.rmtree(replica.path, ignore_errors=True)
    for region in replica.path.parents[1].glob(f"{replica.region_prefix}*"):
        region.unlink(missing_ok=True)


def _stack_limits(body_bytes: int) -> tuple[int, int]:
    """Triton copies a form-encoded body, which is what `curl -d` claims to send, twice onto a thread's stack.

    At the usual 8 MB, one photograph would crash it. The room is only address space until it is used.
    """
    wanted, hard = 2 * body_bytes + (8 << 20), resource.getrlimit(resource.RLIMIT_STACK)[1]
    return wanted if hard == resource.RLIM_INFINITY else min(wanted, hard), hard


def _write(output: bytes) -> None:
    with suppress(OSError):  # a closed log must not stop us reading, or Triton would block
        sys.stderr.buffer.write(output)
        sys.stderr.buffer.flush()


def _is_dead(process: psutil.Process) -> bool:
    try:
        # A zombie whose other threads are still exiting still holds its files.
        return not process.is_running() or (
            process.status() == psutil.STATUS_ZOMBIE and process.num_threads() < 2
        )
    except psutil.NoSuchProcess:
        return True


def _stays_dead(process: psutil.Process) -> bool:
    """Triton reaps at once the processes that it expected to end."""
    time.sleep(1)
    return process.is_running()
