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

from triton_omni.api.errors import SetupError
from triton_omni.bagel import demo
from triton_omni.pipeline.engine_choice import fall_back
from triton_omni.runtime.address_space import require_room_for_a_server
from triton_omni.runtime.metrics import BufferedMetrics
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.serving.launcher import backoff
from triton_omni.serving.launcher.endings import abandon, drain, outage
from triton_omni.serving.launcher.local_replicas import keep_replicas
from triton_omni.serving.launcher.log import count_dropped_lines
from triton_omni.serving.launcher.ports import (
    announce_ports,
    check_ports,
    holding_triton_ports,
    listen,
    on_loopback,
)
from triton_omni.serving.launcher.process import TritonProcess, raise_descriptor_limit
from triton_omni.serving.launcher.repository import resolve
from triton_omni.serving.launcher.tls_files import check_tls_files
from triton_omni.serving.launcher.watchdog import TRITON
from triton_omni.settings import Settings, split_address
from triton_omni.settings.planned import PlannedSettings

if TYPE_CHECKING:
    from triton_omni.serving.openai.backend.channel import TritonChannel

_log = logging.getLogger(__name__)

_MASTER_S = 10  # for a master that was started at the same moment


def serve(settings: Settings, flags: Sequence[str], stop: threading.Event) -> None:
    """Serve until `stop` is set. `settings` come from `prepare`."""
    ready, metrics = threading.Event(), BufferedMetrics()
    channel = None
    raise_descriptor_limit()
    count_dropped_lines(metrics)
    with ExitStack() as routes:
        if settings.openai_port:
            # Read as gRPC loads. A restart forks only to exec, and gRPC's fork handlers can hang on a call.
            os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
            from triton_omni.serving.openai.server import local_address, serve_routes  # slow to import

            listener = routes.enter_context(listen(settings.host, settings.openai_port, "openai_port"))
            channel = routes.enter_context(serve_routes(settings, listener, ready, stop, metrics, flags))
            scheme = "https" if settings.ssl_certfile else "http"
            url = f"{scheme}://{local_address(listener, settings.openai_port)}"
            _log.info("the playground is at %s/ and OpenAI's routes are at %s/v1", url, url)

        _wait_for_master(settings, stop, _MASTER_S)
        _Supervisor(settings, flags, channel, metrics, ready, stop).run()


class _Supervisor:
    def __init__(
        self,
        settings: Settings,
        flags: Sequence[str],
        channel: "TritonChannel | None",
        metrics: BufferedMetrics,
        ready: threading.Event,
        stop: threading.Event,
    ) -> None:
        self._settings, self._flags, self._channel, self._metrics = settings, flags, channel, metrics
        self._ready, self._stop = ready, stop
        self._has_served, self._needs_plan, self._delays = False, False, backoff.delays()

    def run(self) -> None:
        """Only the first start can fail for good. What has worked once is tried until it works again."""
        while not self._stop.is_set():
            try:
                with ExitStack() as running:
                    server = self._restart(running) if self._has_served else self._start(running)
                    if not self._stop.is_set():
                        self._open(server)
                        self._serve(server)
            except Exception as error:
                self._ready.clear()
                if self._has_served:
                    self._wait_after(error)
                elif isinstance(error, OSError):
                    raise SetupError(f"cannot start {TRITON}: {error}") from None
                else:
                    raise

    def _start(self, running: ExitStack) -> TritonProcess:
        server, self._settings = _start_any_engine(running, self._settings, self._arguments(), self._stop)
        return server

    def _restart(self, running: ExitStack) -> TritonProcess:
        """With the engine that has worked, as what fails now is no fault of the engine's."""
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
        self._has_served, self._delays = True, backoff.delays()
        self._ready.set()
        announce_ports(self._settings, self._flags)
        if self._settings.model is None:
            _log.info(demo.NOTICE)

    def _serve(self, server: TritonProcess) -> None:
        try:
            part = server.watchdog.watch(self._stop, self._metrics)
        except SetupError as error:  # no answer of that engine's is worth waiting for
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

    def _wait_after(self, error: Exception) -> None:
        if self._stop.is_set():
            _log.error("while stopping: %s", backoff.describe(error))
            return
        delay_s = next(self._delays)
        _log.error("the server did not restart; trying again in %d s: %s", delay_s, backoff.describe(error))
        self._stop.wait(delay_s)


def _start(
    running: ExitStack, settings: Settings, flags: Sequence[str], give_up: threading.Event
) -> TritonProcess:
    """This host's main server, once it is ready, and its replicas'."""
    folder = running.enter_context(closing(RunFolder()))
    check_replicas = running.enter_context(keep_replicas(settings, folder))
    server = running.enter_context(closing(TritonProcess(settings, folder, flags)))
    server.wait_until_ready(give_up, check_replicas)
    return server


def _start_any_engine(
    running: ExitStack, settings: Settings, flags: Sequence[str], give_up: threading.Event
) -> tuple[TritonProcess, Settings]:
    """Return the settings that worked too."""
    while True:
        try:
            return _start(running, settings, flags, give_up), settings
        except SetupError as error:
            running.close()  # before the next plan, which counts what is free
            settings = resolve(fall_back(settings, error))


def _wait_for_master(settings: Settings, stop: threading.Event, timeout_s: float) -> bool:
    """No model can start without it."""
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
    """A quiet server on a free loopback port, for the length of the block. Yield its address."""
    if not settings.runs("coordinator"):
        raise SetupError("stages leaves out the coordinator, without which a server takes no request")
    require_room_for_a_server()
    settings = resolve(on_loopback(settings))
    if settings.model is None:
        _log.info(demo.NOTICE)
    finished = threading.Event()

    def end_if_a_part_dies() -> None:
        with suppress(SetupError):  # the request is told of a self-check that fails with another host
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
