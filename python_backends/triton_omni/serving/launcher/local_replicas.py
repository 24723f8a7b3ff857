"""Keeps this host's DiT replicas running. One that dies is started again alone."""

import logging
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager

from triton_omni.api.errors import SetupError
from triton_omni.runtime.placement import local_replicas
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.runtime.settings import Settings
from triton_omni.serving.launcher.process import TritonProcess

_log = logging.getLogger(__name__)

_RETRY_S = 10


@contextmanager
def keep_replicas(settings: Settings, folder: RunFolder) -> Iterator[None]:
    """For the length of the block. A replica that cannot start at all fails the main server's start."""
    stop = threading.Event()
    keepers = [
        threading.Thread(target=_keep, args=(settings, folder, index, stop), name=f"dit-{index}")
        for index in local_replicas(settings)
    ]
    for keeper in keepers:
        keeper.start()
    try:
        yield
    finally:
        stop.set()
        for keeper in keepers:
            keeper.join()


def _keep(settings: Settings, folder: RunFolder, index: int, stop: threading.Event) -> None:
    has_worked = False
    while not stop.is_set():
        try:
            with closing(TritonProcess(settings, folder, replica=index)) as server:
                if server.wait_until_ready(stop):
                    has_worked = True
                    server.show_log(past=False)
                    if server.watch(stop):
                        _log.error("replica dit-%d has died or stopped answering; starting it again", index)
        except (SetupError, OSError) as error:
            if not has_worked:
                folder.startup_error.write_bytes(str(error).encode(errors="surrogateescape"))
                return
            _log.error("replica dit-%d does not start, and will be tried again: %s", index, error)
            stop.wait(_RETRY_S)
