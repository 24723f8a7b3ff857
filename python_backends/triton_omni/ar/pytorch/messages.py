"""What the scheduler is told, and what it decides."""

from dataclasses import dataclass
from typing import Any

from triton_omni.errors import RequestError
from triton_omni.jobs import Decoding, Failed, Finished, TextJob, Tokens
from triton_omni.kv.ledger import Direction
from triton_omni.kv.ticket import Prefix


@dataclass(frozen=True)
class Abort:
    job_id: str
    error: RequestError


@dataclass(frozen=True)
class StepDone:
    step_id: int
    result: list[int] | RequestError  # a token for each piece that samples


@dataclass(frozen=True)
class TransferDone:
    transfer_id: int
    result: Any  # a load's KV, a save's ticket, or a RequestError


@dataclass(frozen=True)
class Piece:
    """One job's share of a step. It says all that the runner needs, whatever earlier steps held."""

    job_id: str
    blocks: tuple[int, ...]
    first_slot: int
    first_position: int
    ids: tuple[int, ...]  # empty for the job's pending token, which lies in its own blocks at `first_slot`
    decoding: Decoding | None  # set if a token is sampled after the piece
    draw: int

    @property
    def tokens(self) -> int:
        return len(self.ids) or 1


@dataclass(frozen=True)
class Step:
    id: int
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class Load:
    """Read a prefix into memory of the load's own. Only `Install` writes to the pool."""

    transfer_id: int
    prefix: Prefix


@dataclass(frozen=True)
class Install:
    job_id: str
    blocks: tuple[int, ...]
    kv: Any


@dataclass(frozen=True)
class Save:
    transfer_id: int
    key: str
    prefix: Prefix
    blocks: tuple[int, ...]
    slots: range


@dataclass(frozen=True)
class Stale:
    """A completion was ignored."""

    what: str


@dataclass(frozen=True)
class TimedOut:
    direction: Direction


Input = TextJob | Abort | StepDone | TransferDone
Decision = Step | Load | Install | Save | Stale | TimedOut | Tokens | Finished | Failed
