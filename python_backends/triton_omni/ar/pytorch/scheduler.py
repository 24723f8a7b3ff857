"""Continuous batching as a pure state machine, without torch, threads or a clock.

The engine must run steps, installs and swaps in the order given. So a step that was launched past a job's
end, or a swap that reads a preempted job's blocks, finishes before the next owner of those blocks writes.
"""

import itertools
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from triton_omni.api.errors import RequestError, StageFailed, Timeout
from triton_omni.ar.contract import TRANSFER_TIMEOUT_S
from triton_omni.ar.pytorch.blocks import BlockPool
from triton_omni.ar.pytorch.messages import (
    Abort,
    Decision,
    DropSwapped,
    Input,
    Install,
    Load,
    MaskDone,
    Save,
    ScheduledChunk,
    Stale,
    Step,
    StepDone,
    SwapIn,
    SwapOut,
    TimedOut,
    TransferDone,
)
from triton_omni.ar.pytorch.preemption import Overcommit, choose_victims, pause_steps
from triton_omni.ar.pytorch.sequence import CHUNK_TOKENS, TURN_STEPS, Phase, Sequence
from triton_omni.jobs.messages import Failed, Finished, Logprobs, TextJob, Tokens
from triton_omni.jobs.ticket import Ticket

_LOAD_ATTEMPTS = 3


@dataclass
class _Launched:
    step: Step
    expires_at: float
    done: StepDone | None = None


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        *,
        max_batch_tokens: int,
        steps_in_flight: int,
        chunk_tokens: int = CHUNK_TOKENS,
        transfer_timeout_s: float = TRANSFER_TIMEOUT_S,
    ) -> None:
        """Synchronous scheduling is one step in flight."""
        self._pool, self._transfer_timeout_s = pool, transfer_timeout_s
        self._max_batch_tokens, self._steps_in_flight = max_batch_tokens, steps_in_flight
        self._chunk_tokens = chunk_tokens
        self._sequences: dict[str, Sequence] = {}  # in order of arrival
        self._launched: deque[_Launched] = deque()
        self._transfers: dict[int, tuple[Load | Save, float]] = {}  # the open ones, and when each expires
        self._transfer_ids = itertools.count()  # never reused, so a late completion cannot pass for a retry's
        self._next_step = 0
        self._decisions: list[Decision] = []
        self._now = 0.0

    @property
    def waiting(self) -> int:
        return sum(not sequence.blocks for sequence in self._sequences.values())

    def advance(self, inputs: Iterable[Input], now: float) -> list[Decision]:
        """Process the inputs, of which there may be none, and the passing of time. Return the decisions."""
        self._now = now
        masks: list[MaskDone] = []
        for item in inputs:
            match item:
                case TextJob():
                    self._add(item)
                case Abort() if item.job_id in self._sequences:
                    self._fail(item.job_id, item.error)
                case StepDone():
                    self._step_done(item)
                case MaskDone():
                    masks.append(item)
                case TransferDone():
                    self._transfer_done(item)
        self._expire()
        self._commit_steps()
        for mask in masks:  # only now, as the step that missed a mask may be among these inputs
            self._mask_done(mask)
        victims = self._allocate()
        while len(self._launched) < self._steps_in_flight and self._launch(victims):
            pass
        decisions, self._decisions = self._decisions, []
        return decisions

    def _add(self, job: TextJob) -> None:
        sequence = self._sequences[job.id] = Sequence(job, self._now, self._next_step)
        if sequence.most_blocks > self._pool.size:
            self._fail(job.id, StageFailed(f"ar: a job of {sequence.slots_needed} tokens exceeds the pool"))

    # Sharing the pool

    def _allocate(self) -> list[Sequence]:
        """Give blocks to those that lack them. Return the victims that still have a step in flight."""
        sequences = self._sequences.values()
        line = sorted(
            (s for s in sequences if s.lacks_blocks and s.phase is not Phase.SAVING), key=lambda s: s.due
        )
        if not line:
            return []
        overcommit = Overcommit(sequences, self._pool.size)
        # A running job may skip the queue for a block, as it has had its turn and can be preempted.
        for sequence in line:
            if sequence.blocks and self._pool.free and overcommit.allows(sequence):
                self._grant(sequence, overcommit)
        for sequence in line:
            if not sequence.lacks_blocks or not overcommit.allows(sequence):
                continue
            shortfall = sequence.blocks_wanted - len(sequence.blocks) - self._pool.free
            victims = choose_victims(sequence, shortfall, sequences, overcommit, self._next_step)
            if victims is None:
                if sequence.due <= self._next_step:
                    break  # no other job enters the pool before this one, so it cannot starve
                continue
            if any(victim.launched > victim.confirmed for victim in victims):
                return victims  # only confirmed KV is swapped, and the step may yet end the job
            for victim in victims:
                self._preempt(victim)
            self._grant(sequence, overcommit)
        return []

    def _grant(self, sequence: Sequence, overcommit: Overcommit) -> None:
        overcommit.grant(sequence)
        if sequence.blocks:
            sequence.blocks = self._pool.extend(sequence.blocks)
            return
        rooms = [
            range(s.blocks[0], s.blocks[0] + s.most_blocks) for s in self._sequences.values() if s.blocks
        ]
        sequence.blocks = self._pool.allocate(sequence.granted, sequence.most_blocks, rooms)
        sequence.resident_since, sequence.turn_ends = self._next_step, sequence.steps + TURN_STEPS
        if sequence.phase is Phase.SWAPPED:
            self._decisions.append(SwapIn(sequence.job.id, sequence.blocks))
            self._run(sequence)
        elif sequence.job.prefix:
            self._load(sequence, attempt=1)
        else:
            self._run(sequence)

    def _preempt(self, sequence: Sequence) -> None:
        self._decisions.append(SwapOut(sequence.job.id, sequence.blocks, sequence.confirmed_slots))
        self._pool.release(sequence.blocks)
        sequence.phase, sequence.blocks = Phase.SWAPPED, ()
        sequence.due = self._next_step + pause_steps(sequence)
        sequence.timer.begin("queue", self._now)

    # Computing

    def _run(self, sequence: Sequence) -> None:
        sequence.phase = Phase.RUNNING
        sequence.timer.begin("prefill" if sequence.confirmed < len(sequence.job.ids) else "decode", self._now)

    def _launch(self, victims: list[Sequence]) -> bool:
        """Launch a step of whole chunks. The job that has waited longest goes first, and always fits."""
        running = (s for s in self._sequences.values() if s.phase is Phase.RUNNING)
        ready = [s for s in running if s.can_launch and s not in victims]
        if not ready:
            return False
        step_id, room = self._next_step, self._max_batch_tokens
        self._next_step += 1
        chunks: list[ScheduledChunk] = []
        for sequence in sorted(ready, key=lambda s: s.last_step):
            chunk = sequence.next_chunk(self._chunk_tokens)
            if chunk.tokens <= room or not chunks:
                chunks.append(chunk)
                room -= chunk.tokens
                sequence.launched += chunk.tokens
                sequence.steps += 1
                sequence.last_step = sequence.due = step_id
        step = Step(step_id, tuple(chunks))
        # A step expires well after its jobs, or every ordinary timeout would cause a stale completion.
        expires_at = max(self._sequences[p.job_id].deadline for p in chunks) + self._transfer_timeout_s
        self._launched.append(_Launched(step, expires_at))
        self._decisions.append(step)
        return True

    def _step_done(self, done: StepDone) -> None:
        for launched in self._launched:
            if launched.step.id == done.step_id and launched.done is None:
                launched.done = done
                return
        self._decisions.append(Stale(f"step {done.step_id}"))

    def _commit_steps(self) -> None:
        """Commit finished steps in the order of their launch. A step that never reports fails on expiry."""
        while self._launched:
            oldest = self._launched[0]
            if oldest.done is None and oldest.expires_at > self._now:
                return
            self._launched.popleft()
            done = oldest.done or StepDone(oldest.step.id, Timeout("ar: a step never finished"))
            sampled = iter(done.result if isinstance(done.result, list) else ())
            for chunk in oldest.step.chunks:
                token = next(sampled, None) if chunk.draw else None
                sequence = self._sequences.get(chunk.job_id)
                if sequence is None or sequence.phase is not Phase.RUNNING:
                    continue  # launched past the job's end
                if isinstance(done.result, RequestError):
                    self._fail(chunk.job_id, done.result)
                elif chunk.job_id not in done.unmasked:
                    self._confirm(sequence, chunk, token, done.logprobs.get(chunk.job_id, ()))
                elif chunk.first_slot == sequence.confirmed_slots:  # else it followed a void token
                    # The chunk runs again once the mask is there, and writes the same KV.
                    sequence.launched, sequence.awaits_mask = sequence.confirmed, True

    def _mask_done(self, mask: MaskDone) -> None:
        if (sequence := self._sequences.get(mask.job_id)) and sequence.awaits_mask:
            sequence.awaits_mask = False
            if mask.error:
                self._fail(mask.job_id, mask.error)

    def _confirm(
        self, sequence: Sequence, chunk: ScheduledChunk, token: int | None, logprobs: tuple[Logprobs, ...]
    ) -> None:
        sequence.confirmed += chunk.tokens
        if sequence.sampler and token is not None:
            sequence.sampler.accept(token)
            sequence.timer.begin("decode", self._now)
            seconds = dict(sequence.timer.seconds)
            self._decisions.append(Tokens(chunk.job_id, (token,), seconds=seconds, logprobs=logprobs))
        if sequence.has_ended:
            if sequence.job.publish_key is None:
                self._finish(sequence, None)
            else:
                self._save(sequence, sequence.job.publish_key)

    # Transferring

    def _load(self, sequence: Sequence, attempt: int) -> None:
        sequence.phase = Phase.LOADING
        self._open(sequence, Load(next(self._transfer_ids), sequence.job.id, sequence.job.prefix, attempt))

    def _save(self, sequence: Sequence, key: str) -> None:
        sequence.phase = Phase.SAVING
        self._pool.retain(sequence.blocks)  # until the transfer is closed, even if the job ends first
        job, slots = sequence.job, range(sequence.first_slot, sequence.confirmed_slots)
        self._open(sequence, Save(next(self._transfer_ids), job.id, key, job.prefix, sequence.blocks, slots))

    def _open(self, sequence: Sequence, transfer: Load | Save) -> None:
        sequence.timer.begin("transfer", self._now)
        self._transfers[transfer.transfer_id] = transfer, self._now + self._transfer_timeout_s
        self._decisions.append(transfer)

    def _transfer_done(self, done: TransferDone) -> None:
        transfer, _ = self._transfers.get(done.transfer_id, (None, None))
        if transfer is None:
            self._decisions.append(Stale(f"transfer {done.transfer_id}"))
        elif (sequence := self._close(transfer)) is None:
            return
        elif isinstance(done.result, RequestError):
            self._fail(transfer.job_id, done.result)
        elif isinstance(transfer, Save):
            self._finish(sequence, done.result)
        else:
            self._decisions.append(Install(transfer.job_id, sequence.blocks, done.result))
            self._run(sequence)

    def _close(self, transfer: Load | Save) -> Sequence | None:
        """Release what a transfer held, and return its job unless that has ended."""
        del self._transfers[transfer.transfer_id]
        if isinstance(transfer, Save):
            self._pool.release(transfer.blocks)
        return self._sequences.get(transfer.job_id)

    # Ending

    def _expire(self) -> None:
        for sequence in [s for s in self._sequences.values() if s.deadline <= self._now]:
            self._fail(
                sequence.job.id, Timeout(f"ar: the deadline passed while {sequence.phase.name.lower()}")
            )
        for transfer in [each for each, expires_at in self._transfers.values() if expires_at <= self._now]:
            self._decisions.append(TimedOut(transfer.direction))
            if (owner := self._close(transfer)) is None:
                continue
            if isinstance(transfer, Load) and transfer.attempt < _LOAD_ATTEMPTS:
                self._load(owner, transfer.attempt + 1)
            else:
                late = f"a KV {transfer.direction} took over {self._transfer_timeout_s:g} s"
                self._fail(transfer.job_id, StageFailed(f"ar: {late} (attempt {transfer.attempt})"))

    def _finish(self, sequence: Sequence, ticket: Ticket | None) -> None:
        sequence.timer.begin("ended", self._now)
        self._end(Finished(sequence.job.id, dict(sequence.timer.seconds), ticket))

    def _fail(self, job_id: str, error: RequestError) -> None:
        self._end(Failed.of(job_id, error))

    def _end(self, ending: Finished | Failed) -> None:
        sequence = self._sequences.pop(ending.job_id)
        self._pool.release(sequence.blocks)
        if sequence.phase is Phase.SWAPPED:
            self._decisions.append(DropSwapped(ending.job_id))
        self._decisions.append(ending)
