"""Decides which jobs may enter TensorRT-LLM. It is a pure state machine."""

from triton_omni.ar.trtllm.limits import Limits


class BlockAdmission:
    """Admits jobs in order of arrival, and reserves all of a job's blocks at once.

    The library would queue jobs too, but each would wait there with its whole prefix in memory.
    """

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._waiting: dict[str, int] = {}  # in order of arrival
        self._inside: dict[str, int] = {}

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def blocks_in_use(self) -> int:
        return sum(self._inside.values())

    def join(self, job_id: str, blocks: int) -> None:
        self._waiting[job_id] = blocks

    def leave(self, job_id: str) -> None:
        self._waiting.pop(job_id, None)
        self._inside.pop(job_id, None)

    def admit(self) -> list[str]:
        admitted = []
        for job_id, blocks in list(self._waiting.items()):
            if len(self._inside) == self._limits.jobs or self.blocks_in_use + blocks > self._limits.blocks:
                break
            self._inside[job_id] = self._waiting.pop(job_id)
            admitted.append(job_id)
        return admitted
