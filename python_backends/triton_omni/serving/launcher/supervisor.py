"""Keeps a server running: starts it, restarts it when a part dies, and drains it when told to stop."""

import logging
import math
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress

from triton_omni.api.errors import Overloaded, SetupError, StageFailed, Timeout
from triton_omni.bagel import demo
from triton_omni.pipeline.engine_choice import fall_back
from triton_omni.rpc.control import Instruction
from triton_omni.runtime.jobs import Failure
from triton_omni.runtime.metrics import BufferedMetrics
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.runtime.settings import Settings, split_address
from triton_omni.serving.launcher.local_replicas import keep_replicas
from triton_omni.serving.launcher.ports import announce_ports, check_ports, listen, on_loopback
from triton_omni.serving.launcher.process import TICK_S, TritonProcess
from triton_omni.serving.launcher.repository import resolve
from triton_omni.serving.launcher.tls_files import check_tls_files

_log = logging.getLogger(__name__)

_MASTER_S = 10  # for a master that was started at the same moment
_SURVIVORS_S = 5  # for requests that do not need the part that died
_EXIT_S = 15


def serve(settings: Settings, flags: Sequence[str], stop: threading.Event) -> None:
    """Serve until `stop` is set. `settings` come from `prepare`."""
    ready, metrics = threading.Event(), BufferedMetrics()
    channel = None
    with ExitStack() as routes:
        if settings.openai_port:
            from triton_omni.serving.openai.server import local_address, serve_routes  # slow to import

            listener = routes.enter_context(listen(settings.host, settings.openai_port, "openai_port"))
            channel = routes.enter_context(serve_routes(settings, listener, ready, stop, metrics, flags))
            scheme = "https" if settings.ssl_certfile else "http"
            url = f"{scheme}://{local_address(listener, settings.openai_port)}"
            _log.info("the playground is at %s/ and OpenAI's routes are at %s/v1", url, url)

        _wait_for_master(settings, stop, _MASTER_S)
        while not stop.is_set():
            with ExitStack() as running:
                arguments = [*flags, *(channel.triton_args() if channel else ())]
                server, settings = _start(running, settings, arguments, stop)
                if stop.is_set():
                    return
                server.show_log()
                RunFolder().close()  # sweeps again: a killed predecessor's models may have outlived our start
                if channel:
                    channel.connect()
                ready.set()
                announce_ports(settings)
                if settings.model is None:
                    _log.info(demo.NOTICE)
                try:
                    part = server.watch(stop, metrics)
                except SetupError as error:
                    ready.clear()
                    running.close()  # no answer of that engine's is worth waiting for
                    settings = resolve(fall_back(settings, error))
                    continue
                ready.clear()
                if part is None:
                    _drain(server, settings)
                    return
                _abandon(server, part, settings)
            if not _wait_for_master(settings, stop, 0):
                _log.warning("waiting for Mooncake's master at %s", settings.mooncake_master)
                _wait_for_master(settings, stop, math.inf)


def _start(
    running: ExitStack, settings: Settings, flags: Sequence[str], give_up: threading.Event
) -> tuple[TritonProcess, Settings]:
    """This host's main server, once it is ready, and its replicas'. Return the settings that worked too."""
    while True:
        folder = running.enter_context(closing(RunFolder()))
        running.enter_context(keep_replicas(settings, folder))
        server = running.enter_context(closing(TritonProcess(settings, folder, flags)))
        try:
            server.wait_until_ready(give_up)
            return server, settings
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
    check_tls_files(settings, flags)
    check_ports(settings, flags)
    return resolve(settings)


@contextmanager
def private_server(settings: Settings) -> Iterator[str]:
    """A quiet server on a free loopback port, for the length of the block. Yield its address."""
    if not settings.runs("coordinator"):
        raise SetupError("stages leaves out the coordinator, without which a server takes no request")
    settings = resolve(on_loopback(settings))
    if settings.model is None:
        _log.info(demo.NOTICE)
    finished = threading.Event()

    def end_if_a_part_dies() -> None:
        with suppress(SetupError):  # the request is told of a self-check that fails with another host
            if part := server.watch(finished):
                _abandon(server, part, settings)

    watcher = threading.Thread(target=end_if_a_part_dies, name="server-watch")
    with ExitStack() as running:
        server, settings = _start(
            running, settings, ["--allow-http=false", "--allow-metrics=false"], finished
        )
        try:
            watcher.start()
            yield f"grpc://127.0.0.1:{settings.grpc_port}"
        finally:
            finished.set()
            if watcher.is_alive():
                watcher.join()


def _drain(server: TritonProcess, settings: Settings) -> None:
    """Triton refuses calls once it is stopping, so requests and jobs must end before it hears the signal."""
    timeout_s = settings.drain_timeout_s
    _log.info("draining for up to %g s", timeout_s)
    refusal = Instruction(refuse_new=Failure.of(Overloaded("the server is shutting down")))
    # A stage server's fronts run its unfinished jobs again.
    if not _until_idle(server, refusal, timeout_s) and settings.runs("coordinator"):
        late = Timeout(f"coordinator: the server stopped, and drain_timeout_s, {timeout_s:g}, ran out")
        _until_idle(server, Instruction(fail_admitted=Failure.of(late)), 2)
    server.close(_EXIT_S)


def _abandon(server: TritonProcess, part: str, settings: Settings) -> None:
    """Triton cannot free the calls that wait on a dead model, so only a new server holds nothing."""
    _log.error("%s has died or stopped answering; ending this server", part)
    if not settings.runs("coordinator"):
        server.close()  # the sooner its fronts lose the connection, the sooner its jobs run elsewhere
        return
    error = Failure.of(StageFailed(f"{part}: it died or stopped answering, and the server is restarting"))
    news = Instruction(refuse_new=error, dead_stage=part)
    if part == "coordinator":  # no request survives it, and only streams can still be told
        server.instruct(news, "stream")
    else:
        server.instruct(news)
        if not _until_idle(server, Instruction(), _SURVIVORS_S):
            _until_idle(server, Instruction(fail_admitted=error), 1)
    time.sleep(0.3)  # for the last errors to reach their clients
    server.close(grace_s=1)


def _until_idle(server: TritonProcess, instruction: Instruction, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while (status := server.instruct(instruction)) is None or status.busy:
        if time.monotonic() >= deadline or (status is None and server.dead_part()):
            return False
        time.sleep(TICK_S)
    return True
