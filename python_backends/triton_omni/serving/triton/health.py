"""`bagel_coordinator` on a stage server. It coordinates nothing, and is there so that `health` works."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from triton_omni.api.errors import InvalidArgument, RequestError, StageFailed, blame
from triton_omni.api.request import HEALTH
from triton_omni.rpc.control import Instruction, instruct
from triton_omni.runtime.metrics import Metric
from triton_omni.serving.triton.backend import tensors
from triton_omni.serving.triton.backend.base import BackendModel
from triton_omni.serving.triton.backend.worker import reply_later
from triton_omni.settings.placement import inner_stages


class HealthModel(BackendModel):
    name = "coordinator"

    def start(self) -> None:
        self._probes = self.cleanup.enter_context(ThreadPoolExecutor(2, "health"))
        self.metrics.record(Metric.REQUESTS_IN_FLIGHT, 0)  # every server has the three idle gauges
        self.metrics.record(Metric.KV_LEASED_BYTES, 0)
        if not self.settings.runs("ar"):
            self.metrics.record(Metric.KV_BLOCKS_IN_USE, 0)

    def is_ready(self) -> bool:
        """Report the whole server's drain. That is safe here, as no model calls this one."""
        return not self.draining.is_set()

    def respond(self, request: Any) -> None:
        if tensors.read_message(request) != HEALTH:
            raise InvalidArgument("this is a stage server; send requests to its front")
        reply_later(request, self._probes, self._check_health)

    def _check_health(self) -> bytes:
        for stage in inner_stages(self.settings):
            if instruct(self.folder.control_socket(stage), Instruction()) is None:  # a call would hang
                raise StageFailed(f"{stage}: it does not answer")
            try:
                self.call_stage(stage, HEALTH)
            except RequestError as error:
                raise blame(stage, error) from None
        return b"ok"
