"""The scheduler's state for one job."""

from enum import Enum, auto

from triton_omni.ar.contract import PhaseTimer, Sampler
from triton_omni.ar.pytorch.messages import ScheduledChunk
from triton_omni.bagel.spec.config import blocks_for
from triton_omni.jobs.messages import TextJob
from triton_omni.jobs.ticket import next_position, slot_count

# Rounding depends on where a prefill is cut, so the cuts may depend on nothing but the span and the settings.
CHUNK_TOKENS = 256
# Once admitted or swapped in, a job runs this many steps before it can be preempted.
TURN_STEPS = 16


class Phase(Enum):
    WAITING = auto()
    LOADING = auto()
    RUNNING = auto()
    SWAPPED = auto()
    SAVING = auto()


class Sequence:
    """`launched` and `confirmed` count the job's own tokens. KV exists only for the confirmed ones."""

    def __init__(self, job: TextJob, now: float, step: int) -> None:
        self.job = job
        self.deadline = now + job.timeout_s
        self.phase = Phase.WAITING
        self.blocks: tuple[int, ...] = ()
        self.granted = 0  # how many blocks it has, or had when it was swapped out
        self.launched = 0
        self.confirmed = 0
        self.last_step = -1
        self.due = step  # the step from which it may preempt others, which also orders the queue
        self.resident_since = step
        self.steps = 0
        self.turn_ends = 0  # in its own `steps`
        self.first_slot = slot_count(job.prefix)
        self.timer = PhaseTimer(now)
        self.sampler = Sampler(job.decoding) if job.decoding else None
        self.awaits_mask = bool(job.decoding and job.decoding.grammar)
        # The last token that is sampled is never run. It has no KV, but is put in a slot like the others.
        self.most_tokens = len(job.ids) + (job.decoding.max_tokens - 1 if job.decoding else 0)
        self.slots_needed = self.first_slot + self.most_tokens + (job.decoding is not None)
        self.most_blocks = blocks_for(self.slots_needed)

    @property
    def blocks_wanted(self) -> int:
        """The blocks for its next step. To enter the pool it needs a whole turn's, so that no turn stalls."""
        ids = len(self.job.ids)
        tokens = max(self.launched + 1, ids) if self.blocks else max(self.launched, ids) + TURN_STEPS
        return blocks_for(min(self.first_slot + tokens + 1, self.slots_needed))

    @property
    def lacks_blocks(self) -> bool:
        return len(self.blocks) < self.blocks_wanted

    @property
    def can_launch(self) -> bool:
        return self.launched < self.most_tokens and not self.lacks_blocks and not self.awaits_mask

    @property
    def had_its_turn(self) -> bool:
        return self.steps >= self.turn_ends

    @property
    def confirmed_slots(self) -> int:
        """The slots that hold confirmed KV, including the prefix."""
        return self.first_slot + self.confirmed

    @property
    def has_ended(self) -> bool:
        return self.sampler.has_ended if self.sampler else self.confirmed == self.most_tokens

    def next_chunk(self, chunk_tokens: int) -> ScheduledChunk:
        job = self.job
        ids = job.ids[self.launched : self.launched + chunk_tokens]
        sampled_before = self.launched + (len(ids) or 1) - len(job.ids)
        return ScheduledChunk(
            job_id=job.id,
            blocks=self.blocks,
            first_slot=self.first_slot + self.launched,
            first_position=next_position(job.prefix) + self.launched,
            ids=ids,
            draw=self.sampler.prepare(sampled_before) if self.sampler and sampled_before >= 0 else None,
        )
