"""Keeps a server running: starts it, restarts it when a part dies, and drains it when told to stop."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

from triton_omni.api.errors import Overloaded, SetupError, StageFailed, Timeout
from triton_omni.bagel import demo
from triton_omni.jobs.messages import Failure
from triton_omni.kv.opening import require_room_for_uploads
from triton_omni.pipeline.engine_choice import fall_back
from triton_omni.rpc.control import Instruction
from triton_omni.runtime.address_space import require_room_for_a_server, with_limit
from triton_omni.runtime.metrics import BufferedMetrics
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.serving.common.log import count_dropped_lines
from triton_omni.serving.common.model_ids import listed_ids
from triton_omni.serving.launcher.ports import (
    announce_ports,
    check_ports,
    holding_triton_ports,
    listen,
    on_loopback,
)
from triton_omni.serving.launcher.process import TICK_S, TritonProcess, raise_descriptor_limit
from triton_omni.serving.launcher.repository import resolve
from triton_omni.serving.launcher.restarts import Backoff, keep_replicas
from triton_omni.serving.launcher.tls_files import check_tls_files
from triton_omni.serving.launcher.watchdog import TRITON, Watchdog
from triton_omni.settings import Settings, split_address
from triton_omni.settings.planned import PlannedSettings

if TYPE_CHECKING:
    from triton_omni.serving.openai.backend.channel import TritonChannel

_log = logging.getLogger(__name__)

_MASTER_S = 10  # for a master that was started at the same moment
_SURVIVORS_S = 5  # for requests that do not need the part that died
_EXIT_S = 15


def serve(settings: Settings, flags: Sequence[str], stop: threading.Event) -> None:
    """Serve until `stop` is set. `settings` come from `prepare`."""
    raise_descriptor_limit()
    with ExitStack() as lasting:
        if settings.max_adapter_bytes and settings.runs("coordinator"):
            require_room_for_uploads(settings, folder := lasting.enter_context(closing(RunFolder())))
            settings = _with_uploads_folder(settings, folder)
        supervisor = _Supervisor(settings, flags, stop)
        if settings.openai_port:
            supervisor.open_routes(lasting, settings.openai_port)
        _wait_for_master(settings, stop, _MASTER_S)
        supervisor.run()


def _with_uploads_folder(settings: Settings, folder: RunFolder) -> Settings:
    """Every start has a new run folder, so uploaded adapters need another to survive a restart."""
    fallback = PlannedSettings.of(settings).fallback
    return PlannedSettings.of(
        settings,
        uploads_folder=str(folder.path),
        model_ids=listed_ids(settings) if settings.openai_port else (),
        fallback=_with_uploads_folder(fallback, folder) if fallback else None,
    )


class _Supervisor:
    def __init__(self, settings: Settings, flags: Sequence[str], stop: threading.Event) -> None:
        self._settings, self._flags, self._stop = settings, flags, stop
        self._ready, self._metrics = threading.Event(), BufferedMetrics()
        self._channel: TritonChannel | None = None
        self._backoff: Backoff | None = None  # until the first start has succeeded
        self._needs_plan = False
        count_dropped_lines(self._metrics)

    def open_routes(self, routes: ExitStack, port: int) -> None:
        # Read as gRPC loads. A restart forks only to exec, and gRPC's fork handlers can hang on a call.
        os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
        from triton_omni.serving.openai.server import local_address, serve_routes  # slow to import

        listener = routes.enter_context(listen(self._settings.host, port, "openai_port"))
        serving = serve_routes(self._settings, listener, self._ready, self._stop, self._metrics, self._flags)
        self._channel = routes.enter_context(serving)
        url = f"{'https' if self._settings.ssl_certfile else 'http'}://{local_address(listener, port)}"
        _log.info("the playground is at %s/ and OpenAI's routes are at %s/v1", url, url)

    def run(self) -> None:
        """Raise if the first start fails. After that, retry every failed restart until one succeeds."""
        while not self._stop.is_set():
            try:
                with ExitStack() as running:
                    server = self._restart(running) if self._backoff else self._start(running)
                    if not self._stop.is_set():
                        self._open(server)
                        self._serve(server)
            except Exception as error:
                self._ready.clear()
                if self._backoff:
                    self._backoff.wait_after(error)
                elif isinstance(error, OSError):
                    raise SetupError(f"cannot start {TRITON}: {error}") from None
                else:
                    raise

    def _start(self, running: ExitStack) -> TritonProcess:
        server, self._settings = _start_any_engine(running, self._settings, self._arguments(), self._stop)
        return server

    def _restart(self, running: ExitStack) -> TritonProcess:
        """Keep the engine that has worked, because a failure now has another cause."""
        if not _wait_for_master(self._settings, self._stop, 0):
            _log.warning("waiting for Mooncake's master at %s", self._settings.mooncake_master)
            _wait_for_master(self._settings, self._stop, math.inf)
        if self._needs_plan:
            self._settings, self._needs_plan = resolve(self._settings), False
        holding_triton_ports(self._settings).close()
        return _start(running, self._settings, self._arguments(), self._stop)

    def _arguments(self) -> list[str]:
        return [*self._flags, *(self._channel.triton_args() if self._channel else ())]

    def _open(self, server: TritonProcess) -> None:
        server.output.show()
        RunFolder().close()  # sweeps again: a killed predecessor's models may have outlived our start
        if self._channel:
            self._channel.connect()
            self._channel.outage = None
        server.watchdog.report(self._metrics)  # so that every counter exists from the start
        self._backoff = Backoff("the server", self._stop)
        self._ready.set()
        announce_ports(self._settings, self._flags)
        if self._settings.model is None:
            _log.info(demo.NOTICE)

    def _serve(self, server: TritonProcess) -> None:
        try:
            part = server.watchdog.watch(self._stop, self._metrics)
        except SetupError as error:  # the engine failed its self-check, so its requests are not drained
            self._settings, self._needs_plan = fall_back(self._settings, error), True
            return
        finally:
            self._ready.clear()
        if server.watchdog.engine_has_passed:  # from now on, a difference is the replica's fault
            self._settings = PlannedSettings.of(self._settings, fallback=None)
        if part is None:
            drain(server, self._settings)
            return
        if self._channel:
            self._channel.outage = outage(part)
        abandon(server, part, self._settings)


def _start(
    running: ExitStack, settings: Settings, flags: Sequence[str], give_up: threading.Event
) -> TritonProcess:
    """Start this host's main server and its replicas. Return the main server once it is ready."""
    folder = running.enter_context(closing(RunFolder()))
    check_replicas = running.enter_context(keep_replicas(settings, folder))
    server = running.enter_context(closing(TritonProcess(settings, folder, flags)))
    server.wait_until_ready(give_up, check_replicas)
    return server


def _start_any_engine(
    running: ExitStack, settings: Settings, flags: Sequence[str], give_up: threading.Event
) -> tuple[TritonProcess, Settings]:
    """Fall back to the other engine if the start fails. Return the server and the settings that worked."""
    while True:
        try:
            return _start(running, settings, flags, give_up), settings
        except SetupError as error:
            running.close()  # before the next plan, which counts what is free
            settings = resolve(fall_back(settings, error))


def _wait_for_master(settings: Settings, stop: threading.Event, timeout_s: float) -> bool:
    """Return whether Mooncake's master answers in time. No model can start without it."""
    if not settings.mooncake_master:
        return True
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            socket.create_connection(split_address(settings.mooncake_master), timeout=2).close()
            return True
        except (OSError, UnicodeError):
            if time.monotonic() >= deadline or stop.wait(0.5):
                return False


def prepare(settings: Settings, flags: Sequence[str] = ()) -> Settings:
    """Find what would stop the server from starting, before it loads anything."""
    require_room_for_a_server()
    check_tls_files(settings, flags)
    check_ports(settings, flags)
    return resolve(settings)


@contextmanager
def private_server(settings: Settings) -> Iterator[str]:
    """Run a quiet server on a free loopback port during the block, and yield its address."""
    if not settings.runs("coordinator"):
        raise SetupError("stages leaves out the coordinator, without which a server takes no request")
    require_room_for_a_server()
    settings = resolve(on_loopback(settings))
    if settings.model is None:
        _log.info(demo.NOTICE)
    finished = threading.Event()

    def end_if_a_part_dies() -> None:
        with suppress(SetupError):  # if a self-check with another host fails, the request reports it
            if part := server.watchdog.watch(finished):
                abandon(server, part, settings)

    watcher = threading.Thread(target=end_if_a_part_dies, name="server-watch")
    with ExitStack() as running:
        server, settings = _start_any_engine(
            running, settings, ["--allow-http=false", "--allow-metrics=false"], finished
        )
        try:
            watcher.start()
            yield f"grpc://127.0.0.1:{settings.grpc_port}"
        finally:
            finished.set()
            if watcher.is_alive():
                watcher.join()


def drain(server: TritonProcess, settings: Settings) -> None:
    """Triton refuses calls once it is stopping, so requests and jobs must end before it hears the signal."""
    timeout_s = settings.drain_timeout_s
    _log.info("draining for up to %g s", timeout_s)
    refusal = Instruction(refuse_new=Failure.of(Overloaded("the server is shutting down")))
    # A stage server's fronts run its unfinished jobs again.
    if not _until_idle(server.watchdog, refusal, timeout_s) and settings.runs("coordinator"):
        late = Timeout(f"coordinator: the server stopped, and drain_timeout_s, {timeout_s:g}, ran out")
        _until_idle(server.watchdog, Instruction(fail_admitted=Failure.of(late)), 2)
    server.close(_EXIT_S)


def abandon(server: TritonProcess, part: str, settings: Settings) -> None:
    """End a server that has lost `part`. Triton can never free the calls that wait on a dead model."""
    _log.error(with_limit(f"{part} has died or stopped answering; ending this server"))
    # A dead Triton delivers no answers. A stage server ends at once, so that its fronts move its jobs.
    if part == TRITON or not settings.runs("coordinator"):
        server.close()
        return
    error = Failure.of(StageFailed(outage(part)))
    news = Instruction(refuse_new=error, dead_stage=part)
    with suppress(OSError):
        if part == "coordinator":  # no request survives it, and only streams can still be told
            server.watchdog.instruct(news, "stream")
        else:
            server.watchdog.instruct(news)
            if not _until_idle(server.watchdog, Instruction(), _SURVIVORS_S):
                _until_idle(server.watchdog, Instruction(fail_admitted=error), 1)
    time.sleep(0.3)  # for the last errors to reach their clients
    server.close(grace_s=1)


def outage(part: str) -> str:
    return f"{part}: it died or stopped answering, and the server is restarting"


def _until_idle(watchdog: Watchdog, instruction: Instruction, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while (status := watchdog.instruct(instruction)) is None or status.busy:
        if time.monotonic() >= deadline or (status is None and watchdog.dead_part()):
            return False
        time.sleep(TICK_S)
    return True
