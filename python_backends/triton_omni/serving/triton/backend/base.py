"""The base class of our Triton models, which starts and stops them."""

import gc
import json
import logging
import os
import threading
import time
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import triton_python_backend_utils as pb_utils

from triton_omni.api.errors import RequestError, SetupError, blame
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.rpc import wire
from triton_omni.rpc.control import ControlServer, Status
from triton_omni.runtime.metrics import BufferedMetrics, Metrics
from triton_omni.runtime.run_folder import RunFolder
from triton_omni.runtime.threads import spawn
from triton_omni.serving.common.loaded_models import DrainMark, LoadedModels
from triton_omni.serving.common.numpy_check import check_numpy
from triton_omni.serving.triton.backend import calls, tensors
from triton_omni.serving.triton.backend.metrics import TritonMetrics
from triton_omni.settings.placement import ReplicaPlace
from triton_omni.settings.planned import PlannedSettings


class BackendModel:
    name: ClassVar[str]  # one of `PARTS`

    def initialize(self, args: dict[str, str]) -> None:
        logger = logging.getLogger("triton_omni")
        logger.handlers, logger.propagate = [_TritonLog()], False
        logger.setLevel(logging.INFO)
        threading.excepthook = _exit_with_thread
        spawn("orphan-watch", _exit_with, os.getppid())
        _make_region_private()

        with ExitStack() as self.cleanup:
            self.folder = RunFolder.of_model(args["model_name"], Path(args["model_repository"]))
            self.cleanup.callback(self.folder.close)
            self.replica = ReplicaPlace.of_this_server(self.folder)
            self.loaded = LoadedModels((self.replica or self.folder).path)
            self.draining = DrainMark((self.replica or self.folder).path)
            try:
                check_numpy(Path("/proc/self/exe"))
                self.config = json.loads(args["model_config"])
                parameters = self.config.get("parameters", {})
                # Triton's Python takes file names to be ASCII, whatever the locale.
                values = {key: os.fsdecode(each["string_value"].encode()) for key, each in parameters.items()}
                self.settings = PlannedSettings.parse(values)
                if self.settings.ar_engine == "auto":
                    raise SetupError("ar_engine auto is for serve; config.pbtxt must say pytorch or trtllm")
                self.metrics: Metrics = (
                    BufferedMetrics()
                    if self.replica
                    else TritonMetrics(self.settings.name, self._another_serves)
                )
                self.cleanup.callback(self.metrics.close)
                self.start()
            except SetupError as error:
                report = (self.replica or self.folder).startup_error
                report.write_bytes(str(error).encode(errors="surrogateescape"))
                raise
            self.loaded.add(self.name)
            self.cleanup.callback(self.loaded.remove, self.name)
            if isinstance(self.metrics, TritonMetrics):
                self.metrics.publish_gauges()
            calls.gate.is_loaded = self._is_loaded
            self._stop = self.cleanup.pop_all().close

    def start(self) -> None:
        """Load what the model needs, and put what must be closed on `self.cleanup`."""

    def execute(self, requests: list[Any]) -> list[Any] | None:
        (request,) = requests  # Triton batches nothing for a model whose max_batch_size is 0
        calls.gate.note_request()
        try:
            response = self.respond(request)
        except RequestError as error:
            response = tensors.failure(error)
        return None if response is None else [response]

    def respond(self, request: Any) -> Any:
        """Return the response, or None if it goes out later, through the request's sender."""
        raise NotImplementedError

    def finalize(self) -> None:
        calls.gate.close()
        self._stop()
        gc.freeze()  # the process exits next, and need not search torch's objects for cycles first

    def model_name(self, part: str) -> str:
        return f"{self.settings.name}_{part}"

    def _another_serves(self) -> bool:
        return self.loaded.pid(self.name) not in (None, os.getpid())

    def _is_loaded(self) -> bool:
        """Check the process too, because after a reload the model's name is ready in another process."""
        is_latest = self.loaded.pid(self.name) == os.getpid()
        return is_latest and calls.is_ready(self.model_name(self.name))

    def call_stage(self, stage: str, message: bytes) -> bytes:
        return wire.call_stage(lambda to, data: tensors.caller(to)(data), self.settings.name, stage, message)

    def ping(self, part: str, **inputs: bytes) -> None:
        try:
            tensors.ping(self.model_name(part), **inputs)
        except RequestError as error:
            raise blame(part, error) from None

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return open_checkpoint(self.settings, quiet=True)


class WatchedModel(BackendModel):
    """Its control socket only tells the launcher that it is not frozen."""

    def start(self) -> None:
        socket = self.folder.control_socket(self.name)
        self.cleanup.callback(ControlServer(socket, lambda _: Status(busy=False, lost_stages=())).close)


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
    """Exit when a thread crashes. The model would still send heartbeats, and leave its requests waiting."""
    try:
        logging.getLogger(__name__).error("a thread crashed; ending this model", exc_info=crash.exc_value)
        time.sleep(0.2)  # Triton logs from another thread
    finally:
        os._exit(1)


def _exit_with(server: int) -> None:
    """Exit when Triton dies. A busy model would otherwise keep its memory and its lock on the run folder."""
    while os.getppid() == server:
        time.sleep(0.2)
    os._exit(1)
