"""The scheduler's inputs, and the decisions that it returns."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from triton_omni.api.errors import RequestError
from triton_omni.ar.contract import Draw
from triton_omni.jobs.messages import Failed, Finished, Logprobs, TextJob, Tokens
from triton_omni.jobs.ticket import Prefix
from triton_omni.kv.store import Direction


@dataclass(frozen=True)
class Abort:
    job_id: str
    error: RequestError


@dataclass(frozen=True)
class StepDone:
    step_id: int
    result: list[int] | RequestError  # a token for each chunk that samples
    logprobs: dict[str, tuple[Logprobs, ...]] = field(default_factory=dict)  # by job
    unmasked: frozenset[str] = frozenset()  # the jobs whose mask was not ready, so that their token is void


@dataclass(frozen=True)
class MaskDone:
    """A job's first mask, or one that a step has reported as not ready, is there or has failed."""

    job_id: str
    error: RequestError | None = None


@dataclass(frozen=True)
class TransferDone:
    transfer_id: int
    result: Any  # a load's KV, a save's ticket, or a RequestError


@dataclass(frozen=True)
class ScheduledChunk:
    """One job's share of a step. It holds all that the runner needs, whatever the earlier steps were."""

    job_id: str
    blocks: tuple[int, ...]
    first_slot: int
    first_position: int
    ids: tuple[int, ...]  # empty for the job's pending token, which lies in its own blocks at `first_slot`
    draw: Draw | None  # set if a token is sampled after the chunk

    @property
    def tokens(self) -> int:
        return len(self.ids) or 1


@dataclass(frozen=True)
class Step:
    id: int
    chunks: tuple[ScheduledChunk, ...]


@dataclass(frozen=True)
class Load:
    """Read a prefix into new memory. Only `Install` writes to the pool, so a late load harms nothing."""

    transfer_id: int
    job_id: str
    prefix: Prefix
    attempt: int
    direction: ClassVar[Direction] = "load"


@dataclass(frozen=True)
class Install:
    job_id: str
    blocks: tuple[int, ...]
    kv: Any


@dataclass(frozen=True)
class SwapOut:
    """Copy a job's first `slots`, and the pending token after them, to host memory."""

    job_id: str
    blocks: tuple[int, ...]
    slots: int


@dataclass(frozen=True)
class SwapIn:
    """Move what was swapped out into `blocks`."""

    job_id: str
    blocks: tuple[int, ...]


@dataclass(frozen=True)
class DropSwapped:
    job_id: str


@dataclass(frozen=True)
class Save:
    transfer_id: int
    job_id: str
    key: str
    prefix: Prefix
    blocks: tuple[int, ...]
    slots: range
    attempt: ClassVar[int] = 1  # a key can be filled only once
    direction: ClassVar[Direction] = "save"


@dataclass(frozen=True)
class Stale:
    """A completion was ignored."""

    what: str


@dataclass(frozen=True)
class TimedOut:
    direction: Direction


Input = TextJob | Abort | StepDone | MaskDone | TransferDone
Swap = SwapOut | SwapIn | DropSwapped
Decision = Step | Load | Install | Swap | Save | Stale | TimedOut | Tokens | Finished | Failed
