"""Keeps this host's DiT replicas running. One that dies is started again alone."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager

from triton_omni.runtime.address_space import with_limit
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.serving.launcher.process import TritonProcess
from triton_omni.settings import Settings
from triton_omni.settings.placement import local_replicas

_log = logging.getLogger(__name__)
_FIRST_S, _LONGEST_S = 1, 30


@contextmanager
def keep_replicas(settings: Settings, folder: RunFolder) -> Iterator[Callable[[], None]]:
    """For the length of the block. Yield a check that raises if a replica's first start has failed."""
    stop, failures = threading.Event(), list[Exception]()

    def check() -> None:
        if failures:
            raise failures.pop(0)

    with ExitStack() as keepers:
        for index in local_replicas(settings):
            arguments = settings, folder, index, stop, failures.append
            keeper = threading.Thread(target=_keep, args=arguments, name=f"dit-{index}")
            keeper.start()
            keepers.callback(keeper.join)
            keepers.callback(stop.set)
        yield check


def _keep(
    settings: Settings,
    folder: RunFolder,
    index: int,
    stop: threading.Event,
    fail: Callable[[Exception], None],
) -> None:
    has_worked, waits = False, delays()
    while not stop.is_set():
        try:
            with closing(TritonProcess(settings, folder, replica=index)) as server:
                if server.wait_until_ready(stop):
                    has_worked, waits = True, delays()
                    server.output.show(past=False)
                    if part := server.watchdog.watch(stop):
                        news = f"its {part} process has died or stopped answering"
                        _log.error(with_limit(f"replica dit-{index}: {news}; starting it again"))
        except Exception as error:
            if not has_worked:
                fail(error)
                return
            delay_s, cause = next(waits), describe(error)
            _log.error("replica dit-%d did not restart; trying again in %d s: %s", index, delay_s, cause)
            stop.wait(delay_s)


def delays() -> Iterator[int]:
    delay_s = _FIRST_S
    while True:
        yield delay_s
        delay_s = min(2 * delay_s, _LONGEST_S)


def describe(error: Exception) -> str:
    """On one line, whatever its kind."""
    return " ".join(str(error).splitlines()) or type(error).__name__
