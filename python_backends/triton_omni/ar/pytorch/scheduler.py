"""Continuous batching as a pure state machine: no torch, no threads, no clock.

It relies on one promise from whoever carries out its decisions: `Step`s and `Install`s run in the order
given. So a step that was launched past a job's end is over before the next holder of those blocks writes.
"""

import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from triton_omni.ar.pytorch.blocks import BlockPool
from triton_omni.ar.pytorch.messages import (
    Abort,
    Decision,
    Input,
    Install,
    Load,
    Piece,
    Save,
    Stale,
    Step,
    StepDone,
    TimedOut,
    TransferDone,
)
from triton_omni.ar.pytorch.sequence import CHUNK_TOKENS, Phase, Sequence
from triton_omni.bagel.config import blocks_for
from triton_omni.errors import RequestError, StageFailed, Timeout
from triton_omni.jobs import Failed, Finished, TextJob, Tokens
from triton_omni.kv.ledger import Direction, Ledger, Transfer
from triton_omni.kv.ticket import Ticket

_LOAD_ATTEMPTS = 3


@dataclass
class _Launched:
    step: Step
    expires_at: float
    result: list[int] | RequestError | None = None


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        ledger: Ledger,
        *,
        max_batch_tokens: int,
        steps_in_flight: int,
        chunk_tokens: int = CHUNK_TOKENS,
    ) -> None:
        """Synchronous scheduling is one step in flight."""
        self._pool, self._ledger = pool, ledger
        self._max_batch_tokens, self._steps_in_flight = max_batch_tokens, steps_in_flight
        self._chunk_tokens = chunk_tokens
        self._sequences: dict[str, Sequence] = {}  # in order of arrival
        self._launched: deque[_Launched] = deque()
        self._step_ids = itertools.count()
        self._decisions: list[Decision] = []
        self._now = 0.0

    @property
    def waiting(self) -> int:
        return len(self._in(Phase.WAITING))

    def advance(self, inputs: Iterable[Input], now: float) -> list[Decision]:
        """Take in what has happened, which may be nothing but time, and say what to do."""
        self._now = now
        for item in inputs:
            match item:
                case TextJob():
                    self._add(item)
                case Abort() if item.job_id in self._sequences:
                    self._fail(item.job_id, item.error)
                case StepDone():
                    self._step_done(item)
                case TransferDone():
                    self._transfer_done(item)
        self._expire()
        self._commit_steps()
        self._admit()
        while len(self._launched) < self._steps_in_flight and self._launch():
            pass
        decisions, self._decisions = self._decisions, []
        return decisions

    def _add(self, job: TextJob) -> None:
        sequence = self._sequences[job.id] = Sequence(job, self._now)
        if blocks_for(sequence.slots_needed) > self._pool.size:
            self._fail(job.id, StageFailed(f"ar: a job of {sequence.slots_needed} tokens exceeds the pool"))

    def _admit(self) -> None:
        """First come, first served. A job gets all its blocks at once, so none ever waits while holding."""
        for sequence in self._in(Phase.WAITING):
            blocks = self._pool.allocate(blocks_for(sequence.slots_needed))
            if blocks is None:
                return
            sequence.blocks = blocks
            if sequence.job.prefix:
                self._load(sequence, attempt=1)
            else:
                self._run(sequence)

    # Computing

    def _run(self, sequence: Sequence) -> None:
        sequence.phase = Phase.RUNNING
        sequence.timesheet.begin("prefill", self._now)

    def _launch(self) -> bool:
        """A piece fits whole or waits. Whoever has waited longest goes first, and the first always fits."""
        ready = [s for s in self._in(Phase.RUNNING) if s.launched < s.most_tokens]
        if not ready:
            return False
        step_id, room = next(self._step_ids), self._max_batch_tokens
        pieces: list[Piece] = []
        for sequence in sorted(ready, key=lambda s: s.last_step):
            piece = sequence.next_piece(self._chunk_tokens)
            if piece.tokens <= room or not pieces:
                pieces.append(piece)
                room -= piece.tokens
                sequence.launched += piece.tokens
                sequence.last_step = step_id
        step = Step(step_id, tuple(pieces))
        # Well after its last job, or every ordinary timeout would make a stale completion.
        expires_at = max(self._sequences[p.job_id].deadline for p in pieces) + self._ledger.timeout_s
        self._launched.append(_Launched(step, expires_at))
        self._decisions.append(step)
        return True

    def _step_done(self, done: StepDone) -> None:
        for launched in self._launched:
            if launched.step.id == done.step_id and launched.result is None:
                launched.result = done.result
                return
        self._decisions.append(Stale(f"step {done.step_id}"))

    def _commit_steps(self) -> None:
        """Commit in the order of launching. A step that never reports is given up after its last job."""
        while self._launched:
            oldest = self._launched[0]
            if oldest.result is None and oldest.expires_at > self._now:
                return
            self._launched.popleft()
            sampled = iter(oldest.result if isinstance(oldest.result, list) else ())
            for piece in oldest.step.pieces:
                token = next(sampled, None) if piece.decoding else None
                sequence = self._sequences.get(piece.job_id)
                if sequence is None or sequence.phase is not Phase.RUNNING:
                    continue  # launched past the job's end
                if isinstance(oldest.result, list):
                    self._confirm(sequence, piece, token)
                else:
                    self._fail(piece.job_id, oldest.result or Timeout("ar: a step never finished"))

    def _confirm(self, sequence: Sequence, piece: Piece, token: int | None) -> None:
        sequence.confirmed += piece.tokens
        if token is not None:
            sequence.timesheet.begin("decode", self._now)
            self._decisions.append(Tokens(piece.job_id, (token,)))
        stopped = piece.decoding is not None and token in piece.decoding.stop_ids
        if stopped or sequence.confirmed == sequence.most_tokens:
            if sequence.job.publish_key is None:
                self._finish(sequence, None)
            else:
                self._save(sequence, sequence.job.publish_key)

    # Transferring

    def _load(self, sequence: Sequence, attempt: int) -> None:
        sequence.phase = Phase.LOADING
        sequence.timesheet.begin("transfer", self._now)
        transfer = self._ledger.begin(sequence.job.id, Direction.LOAD, self._now, attempt=attempt)
        self._decisions.append(Load(transfer.id, sequence.job.prefix))

    def _save(self, sequence: Sequence, key: str) -> None:
        sequence.phase = Phase.SAVING
        sequence.timesheet.begin("transfer", self._now)
        self._pool.retain(sequence.blocks)
        transfer = self._ledger.begin(sequence.job.id, Direction.SAVE, self._now, pinned=sequence.blocks)
        slots = range(sequence.first_slot, sequence.first_slot + sequence.confirmed)
        self._decisions.append(Save(transfer.id, key, sequence.job.prefix, sequence.blocks, slots))

    def _transfer_done(self, done: TransferDone) -> None:
        transfer = self._ledger.complete(done.transfer_id)
        if transfer is None:
            self._decisions.append(Stale(f"transfer {done.transfer_id}"))
        elif (sequence := self._unpin(transfer)) is None:
            return
        elif isinstance(done.result, RequestError):
            self._fail(transfer.job_id, done.result)
        elif transfer.direction is Direction.SAVE:
            self._finish(sequence, done.result)
        else:
            self._decisions.append(Install(transfer.job_id, sequence.blocks, done.result))
            self._run(sequence)

    def _unpin(self, transfer: Transfer) -> Sequence | None:
        """Release what a closed transfer held, and return its job unless that has ended."""
        self._pool.release(transfer.pinned)
        return self._sequences.get(transfer.job_id)

    # Ending

    def _expire(self) -> None:
        for sequence in [s for s in self._sequences.values() if s.deadline <= self._now]:
            self._fail(
                sequence.job.id, Timeout(f"ar: the deadline passed while {sequence.phase.name.lower()}")
            )
        for transfer in self._ledger.expire(self._now):
            self._decisions.append(TimedOut(transfer.direction))
            if (owner := self._unpin(transfer)) is None:
                continue
            if transfer.direction is Direction.LOAD and transfer.attempt < _LOAD_ATTEMPTS:
                self._load(owner, transfer.attempt + 1)
            else:
                late = f"a KV {transfer.direction.value} took over {self._ledger.timeout_s:g} s"
                self._fail(transfer.job_id, StageFailed(f"ar: {late} (attempt {transfer.attempt})"))

    def _finish(self, sequence: Sequence, ticket: Ticket | None) -> None:
        sequence.timesheet.begin("ended", self._now)
        self._end(Finished(sequence.job.id, dict(sequence.timesheet.seconds), ticket))

    def _fail(self, job_id: str, error: RequestError) -> None:
        self._end(Failed(job_id, str(error)))

    def _end(self, ending: Finished | Failed) -> None:
        self._pool.release(self._sequences.pop(ending.job_id).blocks)
        self._decisions.append(ending)

    def _in(self, phase: Phase) -> list[Sequence]:
        return [sequence for sequence in self._sequences.values() if sequence.phase is phase]
