"""The back-off between restarts, and the threads that restart this host's DiT replicas one by one."""

import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from triton_omni.runtime.address_space import with_limit
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.serving.launcher.process import TritonProcess
from triton_omni.settings import Settings
from triton_omni.settings.placement import local_replicas

_log = logging.getLogger(__name__)

_FIRST_S, _LONGEST_S = 1, 30


class Backoff:
    """Waits after each failed restart, twice as long as after the one before."""

    def __init__(self, subject: str, stop: threading.Event) -> None:
        self._subject, self._stop, self._delay_s = subject, stop, _FIRST_S

    def wait_after(self, error: Exception) -> None:
        cause = " ".join(str(error).splitlines()) or type(error).__name__
        if self._stop.is_set():
            _log.error("while stopping: %s", cause)
            return
        _log.error("%s did not restart; trying again in %d s: %s", self._subject, self._delay_s, cause)
        self._stop.wait(self._delay_s)
        self._delay_s = min(2 * self._delay_s, _LONGEST_S)


@contextmanager
def keep_replicas(settings: Settings, folder: RunFolder) -> Iterator[Callable[[], None]]:
    """Run the replicas during the block. Yield a check that raises if a replica's first start has failed."""
    stop, indices = threading.Event(), local_replicas(settings)

    def check() -> None:
        for keeper in keepers:
            if keeper.done():
                keeper.result()

    with ThreadPoolExecutor(len(indices) or 1, "dit") as threads:
        try:
            keepers = [threads.submit(_keep, settings, folder, index, stop) for index in indices]
            yield check
        finally:
            stop.set()


def _keep(settings: Settings, folder: RunFolder, index: int, stop: threading.Event) -> None:
    backoff = None  # until the first start has succeeded
    while not stop.is_set():
        try:
            with closing(TritonProcess(settings, folder, replica=index)) as server:
                if server.wait_until_ready(stop):
                    backoff = Backoff(f"replica dit-{index}", stop)
                    server.output.show(past=False)
                    if part := server.watchdog.watch(stop):
                        news = f"its {part} process has died or stopped answering"
                        _log.error(with_limit(f"replica dit-{index}: {news}; starting it again"))
        except Exception as error:
            if backoff is None:
                raise
            backoff.wait_after(error)
