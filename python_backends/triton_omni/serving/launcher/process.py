"""Starts one `tritonserver` process, waits for it to be ready, and cleans up after it."""

import ctypes
import fcntl
import itertools
import os
import resource
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import psutil

from triton_omni.api.errors import SetupError
from triton_omni.device.driver import gpu_count
from triton_omni.kv.opening import store_budget
from triton_omni.runtime.address_space import with_limit
from triton_omni.runtime.run_folder import ENVIRONMENT_VARIABLE, RunFolder
from triton_omni.serving.common.log import Output
from triton_omni.serving.launcher import repository
from triton_omni.serving.launcher.installation import find_tritonserver, safe_from_forms
from triton_omni.serving.launcher.migration import with_migrated_repositories
from triton_omni.serving.launcher.watchdog import TRITON, Watchdog, is_dead
from triton_omni.settings import CLUSTER_KEY_VARIABLE, Settings
from triton_omni.settings.placement import REPLICA_VARIABLE, ReplicaPlace
from triton_omni.settings.triton_args import read_triton_args

TICK_S = 0.05

_TICKS_PER_SCAN = 10  # listing Triton's children reads all of /proc, which takes CPU from the start
_PR_SET_PDEATHSIG = 1
_LEAST_FREE_BYTES = 16 << 20  # each model's region starts at a megabyte and grows
_DESCRIPTORS = 65_536


class TritonProcess:
    def __init__(
        self,
        settings: Settings,
        folder: RunFolder,
        extra_flags: Sequence[str] = (),
        replica: int | None = None,
    ) -> None:
        """Start this host's main server, or that of a `replica`.

        The kernel kills the server when the calling thread ends, so that thread must outlive it.
        """
        self._folder, self._replica = folder, None if replica is None else ReplicaPlace(folder, replica)
        # We cannot see whether other models are still loading.
        self._has_only_our_models = not read_triton_args(extra_flags).model_repository
        with ExitStack() as cleanup:
            if self._replica:
                cleanup.callback(_remove_files, self._replica)
            elif settings.runs("coordinator"):
                store_budget(settings, self._folder)
            if self._folder.free_bytes() < _LEAST_FREE_BYTES:
                raise SetupError("/dev/shm is full; free or enlarge it (docker run --shm-size)")
            hangup_pipe, our_end = os.pipe()
            cleanup.callback(os.close, hangup_pipe)
            cleanup.callback(os.close, our_end)
            self._process = self._spawn(settings, extra_flags, hangup_pipe)
            with ExitStack() as half_made:
                half_made.enter_context(self._process)
                half_made.callback(os.killpg, self._process.pid, signal.SIGKILL)
                _kill_group_on_hangup(hangup_pipe, self._process.pid)
                self._triton = psutil.Process(self._process.pid)
                self.watchdog = Watchdog(settings, folder, self._replica, self._triton, self._has_exited)
                assert self._process.stdout is not None
                self.output = Output(self._process.stdout)
                half_made.pop_all()
            self._cleanup = cleanup.pop_all()

    def _spawn(
        self, settings: Settings, extra_flags: Sequence[str], hangup_pipe: int
    ) -> subprocess.Popen[bytes]:
        home = self._replica or self._folder
        found = find_tritonserver(home.path)
        repository.render(
            settings, home.path / "models", replica=bool(self._replica), preamble=found.preamble
        )
        variables = {ENVIRONMENT_VARIABLE: self._folder.id}
        variables[REPLICA_VARIABLE] = str(self._replica.index) if self._replica else ""
        if settings.cluster_key:
            variables[CLUSTER_KEY_VARIABLE] = settings.cluster_key.get_secret_value()
        if self._replica:
            address = f"--grpc-address={self._replica.grpc_host}", f"--grpc-port={self._replica.PORT}"
            extra_flags = [*address, "--allow-http=false", "--allow-metrics=false"]
        body = 2 * settings.max_images * settings.max_image_bytes + 32 * settings.max_text_bytes
        prctl, most_stack = ctypes.CDLL(None).prctl, resource.getrlimit(resource.RLIMIT_STACK)[1]

        def before_exec() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            is_allowed = most_stack == resource.RLIM_INFINITY or stack < most_stack
            resource.setrlimit(resource.RLIMIT_STACK, (stack if is_allowed else most_stack, most_stack))

        with safe_from_forms(found, home.path, body) as (triton, stack):
            flags = [
                *repository.triton_flags(settings, home.path / "models"),
                f"--backend-config=python,shm-region-prefix-name={home.region_prefix}",
                "--exit-timeout-secs=10",  # for unloading; the requests have been drained by then
                "--model-load-thread-count=8",  # all models at once
                *triton.flags_without_pools(gpu_count()),
            ]
            if triton.has_flag("--http-max-input-size"):  # newer servers stop at 64 MB, below our limits
                flags.append(f"--http-max-input-size={body + (settings.max_adapter_bytes or 0)}")
            return subprocess.Popen(
                [*triton.command, *flags, *with_migrated_repositories(extra_flags, home.path)],
                executable=triton.program,
                env={**triton.environment, **variables},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[hangup_pipe],
                start_new_session=True,  # so Ctrl-C and a hang-up reach us alone, and we drain first
                preexec_fn=before_exec,
            )

    def wait_until_ready(self, give_up: threading.Event, check: Callable[[], None] = lambda: None) -> bool:
        """Triton listens once every model has loaded. Return False if `give_up` came first.

        `check` raises if something else that the start waits for has failed.
        """
        ticks = itertools.count()
        while not give_up.wait(TICK_S):
            check()
            self._raise_reported()
            with suppress(psutil.Error):
                if self._is_listening():
                    self.watchdog.dead_part()
                    return not give_up.wait(2 * TICK_S)  # it opens its ports one after the other
                if next(ticks) % _TICKS_PER_SCAN == 0 and (failure := self._silent_failure()):
                    self._raise_reported()
                    self.close()
                    self.output.show()
                    raise SetupError(with_limit(f"{failure}; its log is above"))
        return False

    def _raise_reported(self) -> None:
        report = (self._replica or self._folder).startup_error
        if report.exists() and (error := report.read_bytes()):  # a full /dev/shm leaves it empty
            raise SetupError(error.decode(errors="replace"))

    def _silent_failure(self) -> str | None:
        """Triton waits for ever for a model whose process died or froze before it said anything."""
        if self._has_exited():
            return f"{TRITON} ended while starting"
        stubs = {f"one of {TRITON}'s models (process {stub.pid})": stub for stub in self._triton.children()}
        if died := [name for name, stub in stubs.items() if is_dead(stub) and _stays_dead(stub)]:
            return f"{died[0]} ended while starting"
        if stopped := self.watchdog.stopped({TRITON: self._triton, **stubs}):
            return f"{stopped} froze while starting"
        if self._has_only_our_models and self.watchdog.start_has_stalled(stubs.values()):
            return f"{TRITON} hung while starting, as it does if it is refused a thread (ulimit -u, pids.max)"
        return None

    def _is_listening(self) -> bool:
        if self._replica:
            return self._replica.socket.exists()
        return any(socket.status == psutil.CONN_LISTEN for socket in self._triton.net_connections())

    def close(self, grace_s: float = 0) -> None:
        """Give Triton `grace_s` to exit, then kill all of its processes and remove their files."""
        if self._process.returncode is not None:
            return
        family = list(self.watchdog.models.values())
        with self._cleanup:
            with suppress(OSError):  # listing needs a file descriptor, but killing works without one
                family += self._triton.children(recursive=True)
            os.kill(self._process.pid, signal.SIGTERM)
            deadline = time.monotonic() + grace_s
            while not self._has_exited() and time.monotonic() < deadline:
                time.sleep(TICK_S)
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            deadline = time.monotonic() + 30  # freeing tens of gigabytes takes a while
            with suppress(OSError):
                while not all(map(is_dead, family)) and time.monotonic() < deadline:
                    time.sleep(TICK_S)
            self.output.wait_for_end()

    def _has_exited(self) -> bool:
        # Only `close` reaps the process, so that its id cannot pass to a process that is not ours.
        return os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


def raise_descriptor_limit() -> None:
    """Triton inherits the limit, and accepts any number of connections. Only `select` needs 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))


def _kill_group_on_hangup(pipe: int, group: int) -> None:
    """Have the kernel kill Triton's models too if we are killed.

    A model that is sending a response to a dead server waits with the GIL held, and cannot end itself.
    """
    fcntl.fcntl(pipe, fcntl.F_SETOWN, -group)
    fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)


def _remove_files(replica: ReplicaPlace) -> None:
    """Remove a replica's files now, because the run folder outlives the replica."""
    shutil.rmtree(replica.path, ignore_errors=True)
    for region in replica.path.parents[1].glob(f"{replica.region_prefix}*"):
        region.unlink(missing_ok=True)


def _stays_dead(process: psutil.Process) -> bool:
    """Return whether a zombie remains. Triton reaps at once the processes that it expected to end."""
    time.sleep(1)
    return process.is_running()
