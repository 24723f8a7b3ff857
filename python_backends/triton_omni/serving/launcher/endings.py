"""The two ways in which a server that has been ready ends, and what its requests are told."""

import logging
import time
from contextlib import suppress

from triton_omni.api.errors import Overloaded, StageFailed, Timeout
from triton_omni.jobs.messages import Failure
from triton_omni.rpc.control import Instruction
from triton_omni.runtime.address_space import with_limit
from triton_omni.serving.launcher.process import TICK_S, TritonProcess
from triton_omni.serving.launcher.watchdog import TRITON, Watchdog
from triton_omni.settings import Settings

_log = logging.getLogger(__name__)

_SURVIVORS_S = 5  # for requests that do not need the part that died
_EXIT_S = 15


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
    """Triton cannot free the calls that wait on a dead model, so only a new server holds nothing."""
    _log.error(with_limit(f"{part} has died or stopped answering; ending this server"))
    # Without Triton no answer gets out. And the sooner a stage's fronts lose it, the sooner its jobs move.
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
