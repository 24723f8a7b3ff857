"""Tracks the KV transfers that are under way. It is a pure state machine, and takes times as arguments."""

import itertools
from dataclasses import dataclass
from enum import Enum

TRANSFER_TIMEOUT_S = 30


class Direction(Enum):
    LOAD = "load"
    SAVE = "save"


@dataclass(frozen=True)
class Transfer:
    id: int
    job_id: str
    direction: Direction
    attempt: int
    expires_at: float
    pinned: tuple[int, ...]  # the blocks that must not be reused while it is open


class TransferTracker:
    """A transfer is open from `begin` until it completes or expires, and is closed exactly once."""

    def __init__(self, timeout_s: float) -> None:
        self.timeout_s = timeout_s
        self._ids = itertools.count()  # never reused, so a late completion cannot pass for a retry's
        self._open: dict[int, Transfer] = {}

    def __len__(self) -> int:
        return len(self._open)

    def begin(
        self, job_id: str, direction: Direction, now: float, *, attempt: int = 1, pinned: tuple[int, ...] = ()
    ) -> Transfer:
        transfer = Transfer(next(self._ids), job_id, direction, attempt, now + self.timeout_s, pinned)
        self._open[transfer.id] = transfer
        return transfer

    def complete(self, transfer_id: int) -> Transfer | None:
        """Close a transfer. None means that the completion is stale: late, or a repeat."""
        return self._open.pop(transfer_id, None)

    def expire(self, now: float) -> list[Transfer]:
        """Close the transfers that are overdue."""
        overdue = [transfer.id for transfer in self._open.values() if transfer.expires_at <= now]
        return [self._open.pop(transfer_id) for transfer_id in overdue]
