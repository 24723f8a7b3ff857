"""Keeps a server running: starts it, restarts it when a part dies, and drains it when told to stop."""

import logging
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from triton_omni import demo
from triton_omni.errors import Overloaded, SetupError, StageFailed, Timeout
from triton_omni.serving.control import Instruction
from triton_omni.serving.process import TICK_S, TritonProcess
from triton_omni.serving.repository import with_local_model
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

_WATCH_S = 0.25
_SILENT_CHECKS = 5  # of the coordinator, at two seconds each
_SURVIVORS_S = 5  # for requests that do not need the part that died
_EXIT_S = 15


def serve(settings: Settings, extra_flags: Sequence[str], stop: threading.Event) -> None:
    """Serve until `stop` is set. `settings` come from `prepare`."""
    ready = threading.Event()
    with ExitStack() as routes:
        if settings.openai_port:
            from triton_omni.serving.openai.server import local_address, serve_routes  # slow to import

            listener = routes.enter_context(_listen(settings.host, settings.openai_port, "openai_port"))
            routes.enter_context(serve_routes(settings, listener, ready))
            url = f"http://{local_address(listener, settings.openai_port)}"
            _log.info("the playground is at %s/ and OpenAI's routes are at %s/v1", url, url)
        _keep_running(settings, extra_flags, stop, ready)


def _keep_running(
    settings: Settings, extra_flags: Sequence[str], stop: threading.Event, ready: threading.Event
) -> None:
    while not stop.is_set():
        server = TritonProcess(settings, extra_flags)
        try:
            if not server.wait_until_ready(stop):
                return
            server.show_log()
            ready.set()
            _announce(settings)
            failure = _watch(server, stop)
            ready.clear()
            if failure is None:
                _drain(server, settings.drain_timeout_s)
            else:
                _abandon(server, failure)
        finally:
            server.stop(grace_s=0)


def prepare(settings: Settings) -> Settings:
    """Find what would stop the server from starting, before it loads anything."""
    if settings.api_key and not settings.openai_port:
        raise SetupError(
            "api_key protects only --openai-port, which is not set; Triton's own ports take no key"
        )
    with ExitStack() as sockets:
        for name in ("http_port", "grpc_port", "metrics_port", "openai_port"):
            if port := getattr(settings, name):
                sockets.enter_context(_listen(settings.host, port, name))
    return with_local_model(settings)


@contextmanager
def private_server(settings: Settings) -> Iterator[str]:
    """A quiet server on a free loopback port, for the length of the block. Yield its address."""
    settings = with_local_model(settings)
    if settings.model is None:
        _log.info(demo.NOTICE)
    with _listen("127.0.0.1", 0, "grpc_port") as probe:
        port = probe.getsockname()[1]
    settings = settings.model_copy(update={"host": "127.0.0.1", "grpc_port": port})
    server = TritonProcess(settings, ["--allow-http=false", "--allow-metrics=false"])
    finished = threading.Event()

    def end_if_a_part_dies() -> None:
        if failure := _watch(server, finished):
            _abandon(server, failure)

    watcher = threading.Thread(target=end_if_a_part_dies, name="server-watch")
    try:
        server.wait_until_ready(finished)
        watcher.start()
        yield f"grpc://127.0.0.1:{port}"
    finally:
        finished.set()
        if watcher.is_alive():
            watcher.join()
        server.stop(grace_s=0)


def _listen(host: str, port: int, name: str) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        flag = name.replace("_", "-")
        raise SetupError(f"cannot listen on {host}:{port}: {reason}; change --{flag} or --host") from None


def _announce(settings: Settings) -> None:
    ports = settings.http_port, settings.grpc_port, settings.metrics_port
    _log.info("ready on %s: HTTP port %d, gRPC port %d, metrics port %d", settings.host, *ports)
    if settings.openai_port:
        _log.info("the playground and OpenAI's routes are ready on port %d", settings.openai_port)
    if settings.model is None:
        _log.info(demo.NOTICE)


def _watch(server: TritonProcess, stop: threading.Event) -> str | None:
    """Return the name of the first part that dies or falls silent, or None once `stop` is set."""
    silent = 0
    while not stop.wait(_WATCH_S):
        if dead := server.dead_part():
            return dead
        status = server.instruct(Instruction())
        if status and status.lost_stages:
            return status.lost_stages[0]
        silent = 0 if status else silent + 1
        if silent >= _SILENT_CHECKS:
            return "coordinator"
    return None


def _drain(server: TritonProcess, timeout_s: float) -> None:
    """Triton refuses BLS calls once it is stopping, so requests must end before it hears the signal."""
    _log.info("draining for up to %g s", timeout_s)
    refusal = Instruction(refuse_new=str(Overloaded("the server is shutting down")))
    if not _until_idle(server, refusal, timeout_s):
        late = Timeout(f"coordinator: the server stopped, and drain_timeout_s, {timeout_s:g}, ran out")
        _until_idle(server, Instruction(fail_admitted=str(late)), 2)
    server.stop(_EXIT_S)


def _abandon(server: TritonProcess, failure: str) -> None:
    """Triton cannot free the calls that wait on a dead model, so only a new server holds nothing."""
    _log.error("%s has died or stopped answering; ending this server", failure)
    error = str(StageFailed(f"{failure}: it died or stopped answering, and the server is restarting"))
    news = Instruction(refuse_new=error, dead_stage=failure)
    if failure == "coordinator":  # no request survives it, and only streams can still be told
        server.instruct(news, "stream")
    else:
        server.instruct(news)
        if not _until_idle(server, Instruction(), _SURVIVORS_S):
            _until_idle(server, Instruction(fail_admitted=error), 1)
    time.sleep(0.3)  # for the last errors to reach their clients
    server.stop(grace_s=1)


def _until_idle(server: TritonProcess, instruction: Instruction, timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while (status := server.instruct(instruction)) is None or status.busy:
        if time.monotonic() >= deadline or (status is None and server.dead_part()):
            return False
        time.sleep(TICK_S)
    return True
