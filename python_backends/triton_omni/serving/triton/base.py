"""What every one of our Triton models does to start and to stop."""

import json
import logging
import os
import threading
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import triton_python_backend_utils as pb_utils

from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.hub import locate
from triton_omni.errors import SetupError
from triton_omni.run_folder import RunFolder
from triton_omni.serving.placement import ReplicaPlace
from triton_omni.serving.triton.metrics import Tally, TritonMetrics
from triton_omni.settings import parse_settings


class Model:
    def initialize(self, args: dict[str, str]) -> None:
        logger = logging.getLogger("triton_omni")
        logger.handlers, logger.propagate = [_TritonLog()], False
        logger.setLevel(logging.INFO)
        threading.excepthook = _exit_with_thread
        threading.Thread(target=_exit_with, args=(os.getppid(),), name="orphan-watch", daemon=True).start()
        _make_region_private()

        with ExitStack() as self.cleanup:
            self.folder = RunFolder.of_this_server()
            self.cleanup.callback(self.folder.close)
            self.replica = ReplicaPlace.of_this_server(self.folder)
            try:
                parameters = json.loads(args["model_config"]).get("parameters", {})
                self.settings = parse_settings(
                    {key: value["string_value"] for key, value in parameters.items()}
                )
                self.metrics = Tally() if self.replica else TritonMetrics()
                self.cleanup.callback(self.metrics.close)
                self.start()
            except SetupError as error:
                report = (self.replica or self.folder).startup_error
                report.write_bytes(str(error).encode(errors="surrogateescape"))
                raise
            self._stop = self.cleanup.pop_all().close

    def start(self) -> None:
        """Load what the model needs, and put what must be closed on `self.cleanup`."""

    def execute(self, requests: list[Any]) -> list[Any] | None:
        """Return None where responses go out later, through the requests' senders."""
        raise NotImplementedError

    def finalize(self) -> None:
        self._stop()

    @cached_property
    def checkpoint(self) -> Checkpoint:
        # Triton's Python takes file names to be ASCII, whatever the locale.
        model = self.settings.model and os.fsdecode(self.settings.model.encode())
        return Checkpoint(locate(model, self.settings.revision))


class _TritonLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        levels = {logging.INFO: pb_utils.Logger.log_info, logging.WARNING: pb_utils.Logger.log_warn}
        line = self.format(record).encode(errors="backslashreplace").decode()
        levels.get(record.levelno, pb_utils.Logger.log_error)(line)


def _make_region_private() -> None:
    """Whatever the umask, Triton lets every user read the region through which our messages pass."""
    region = Path("/proc/self/cmdline").read_bytes().split(b"\0")[2]  # the stub's second argument
    with suppress(FileNotFoundError):
        Path("/dev/shm", os.fsdecode(region).lstrip("/")).chmod(0o600)


def _exit_with_thread(crash: threading.ExceptHookArgs) -> None:
    """A model that has lost a thread would still send heartbeats, and leave its requests waiting."""
    try:
        logging.getLogger(__name__).error("a thread crashed; ending this model", exc_info=crash.exc_value)
        time.sleep(0.2)  # Triton logs from another thread
    finally:
        os._exit(1)


def _exit_with(server: int) -> None:
    """A busy model would outlive a killed server, and keep its memory and its lock on the run folder."""
    while os.getppid() == server:
        time.sleep(0.2)
    os._exit(1)
