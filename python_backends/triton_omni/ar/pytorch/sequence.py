"""How far one job has come."""

from enum import Enum, auto

from triton_omni.ar.contract import Timesheet
from triton_omni.ar.pytorch.messages import Piece
from triton_omni.jobs import TextJob
from triton_omni.kv.ticket import next_position, slot_count

# Rounding depends on where a prefill is cut, so the cuts may depend on nothing but the span and the settings.
CHUNK_TOKENS = 256


class Phase(Enum):
    WAITING = auto()
    LOADING = auto()
    RUNNING = auto()
    SAVING = auto()


class Sequence:
    """`launched` and `confirmed` count the job's own tokens. KV exists only for the confirmed ones."""

    def __init__(self, job: TextJob, now: float) -> None:
        self.job = job
        self.deadline = now + job.timeout_s
        self.phase = Phase.WAITING
        self.blocks: tuple[int, ...] = ()
        self.launched = 0
        self.confirmed = 0
        self.last_step = -1
        self.first_slot = slot_count(job.prefix)
        self.timesheet = Timesheet(now)

    @property
    def most_tokens(self) -> int:
        """How many tokens may be run. The last one sampled never is."""
        return len(self.job.ids) + (self.job.decoding.max_tokens - 1 if self.job.decoding else 0)

    @property
    def slots_needed(self) -> int:
        """The last token sampled has no KV, but it is put in a slot like the others."""
        return self.first_slot + self.most_tokens + (self.job.decoding is not None)

    def next_piece(self, chunk_tokens: int) -> Piece:
        job = self.job
        ids = job.ids[self.launched : self.launched + chunk_tokens]
        sampled_before = self.launched + (len(ids) or 1) - len(job.ids)
        decoding = job.decoding if sampled_before >= 0 else None
        return Piece(
            job_id=job.id,
            blocks=self.blocks,
            first_slot=self.first_slot + self.launched,
            first_position=next_position(job.prefix) + self.launched,
            ids=ids,
            decoding=decoding,
            draw=decoding.first_draw + sampled_before if decoding else 0,
        )
