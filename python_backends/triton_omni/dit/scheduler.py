"""Which job loads, and whose turn it is on the device. A pure state machine: no torch, threads or clock."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from triton_omni.api.errors import RequestError, Timeout
from triton_omni.jobs.costs import Work
from triton_omni.jobs.picture_queue import START_MARGIN, PictureQueue

# Loaded pictures hold KV on the device: together at most this many tokens, 7.5 GB for BAGEL-7B.
HELD_TOKENS = 1 << 17
# So many pictures, and so many image spans, are loaded ahead. A span holds memory until it is saved.
STARTED_JOBS = 4

_SPAN_SHARE = 1 / 3  # of the device's time, while a picture waits


class Phase(Enum):
    WAITING = auto()
    LOADING = auto()
    READY = auto()
    COMPUTING = auto()
    SAVING = auto()


class Start(NamedTuple):
    job_id: str
    phase: Phase  # LOADING or COMPUTING


class Fail(NamedTuple):
    job_id: str
    error: RequestError


@dataclass
class _Job:
    deadline: float
    work: Work | None  # an image span has none
    tokens: int  # a picture's, held from its load to its last turn
    group: str = ""  # the same for all samples of one request
    refusable: bool = False  # an estimate can be wrong, so a request that found the stage idle is not
    phase: Phase = Phase.WAITING
    ended: bool = False  # it keeps its room until its copy or turn lets go of the memory


def started_spans(held_tokens: int) -> int:
    """A device with less room for pictures has less for image spans too."""
    return min(-(-STARTED_JOBS * held_tokens // HELD_TOKENS), STARTED_JOBS)


class DitScheduler:
    def __init__(self, held_tokens: int | None = None) -> None:
        self._held_tokens = held_tokens  # in place of `HELD_TOKENS`, where memory is short
        self._jobs: dict[str, _Job] = {}  # in order of arrival
        self._pictures = PictureQueue()
        self._arrived: list[str] = []
        self._span_lead_s = 0.0  # how far image spans are over their share

    @property
    def open_jobs(self) -> int:
        return sum(not job.ended for job in self._jobs.values())

    @property
    def next_deadline(self) -> float:
        return min((job.deadline for job in self._jobs.values() if not job.ended), default=float("inf"))

    def __contains__(self, job_id: str) -> bool:
        return job_id in self._jobs

    def add_span(self, job_id: str, deadline: float) -> None:
        self._jobs[job_id] = _Job(deadline, None, 0)

    def add_picture(
        self, job_id: str, deadline: float, work: Work, tokens: int, priority: int = 0, group: str = ""
    ) -> None:
        group = group or job_id
        refusable = any(self._jobs[other].group != group for other in self._pictures.order())
        self._jobs[job_id] = _Job(deadline, work, tokens, group, refusable)
        self._pictures.add(job_id, work, priority, deadline)
        self._arrived.append(job_id)

    def ready(self, job_id: str, step: int = 0) -> None:
        """The job's load has ended, or the turn that took it to `step` has."""
        self._jobs[job_id].phase = Phase.READY
        if step:
            self._pictures.advance(job_id, step)

    def saving(self, job_id: str) -> None:
        """The job's last turn has ended."""
        self._jobs[job_id].phase, self._jobs[job_id].tokens = Phase.SAVING, 0
        self._pictures.remove(job_id)

    def finished(self, job_id: str, seconds: dict[str, float]) -> None:
        if work := self._jobs[job_id].work:
            self._pictures.costs.record(work, seconds["denoise"], seconds["vae"])
        self.released(job_id)

    def released(self, job_id: str) -> None:
        """No thread works for the job any more."""
        self._pictures.remove(job_id)
        del self._jobs[job_id]

    def abort(self, job_id: str) -> None:
        self._pictures.remove(job_id)
        self._jobs[job_id].ended = True
        if self._jobs[job_id].phase in (Phase.WAITING, Phase.READY):
            del self._jobs[job_id]

    def charge(self, seconds: float, *, for_span: bool) -> None:
        """Account for a turn. Image spans keep at most two turns of unused share, and none while idle."""
        lead = self._span_lead_s + seconds * (for_span - _SPAN_SHARE)
        if not for_span:
            lead = max(lead, -2 * seconds * _SPAN_SHARE)
        self._span_lead_s = lead if len(self._pictures) else 0.0

    def advance(self, now: float) -> list[Start | Fail]:
        failures = [Fail(job_id, error) for job_id in list(self._jobs) if (error := self._drop(job_id, now))]
        self._arrived.clear()
        starts = [Start(job_id, Phase.LOADING) for job_id in self._to_load()]
        starts += [Start(job_id, Phase.COMPUTING) for job_id in self._to_compute()]
        for start in starts:
            self._jobs[start.job_id].phase = start.phase
        return [*failures, *starts]

    def _drop(self, job_id: str, now: float) -> RequestError | None:
        """Refuse a picture that cannot end in time. Otherwise, under overload, none would end in time."""
        job, pictures = self._jobs[job_id], self._pictures
        error: RequestError | None = None
        if job.ended:
            return None
        if job.deadline <= now:
            error = Timeout("dit: the deadline passed")
        elif job.refusable and job_id in pictures and not pictures.has_started(job_id) and len(pictures) > 1:
            waiting_s = pictures.seconds_to_wait(job_id, now) if job_id in self._arrived else 0
            if job.phase is not Phase.COMPUTING:
                error = pictures.lateness("dit", job_id, now, START_MARGIN, waiting_s)
        if error:
            self.abort(job_id)
        return error

    def _to_load(self) -> list[str]:
        budget = self._held_tokens or HELD_TOKENS
        spans = self._spans()[: started_spans(budget)]
        chosen = [job_id for job_id in spans if self._is(job_id, Phase.WAITING)]
        held = sum(job.tokens for job in self._jobs.values() if job.phase is not Phase.WAITING)
        for job_id in self._pictures.order()[:STARTED_JOBS]:
            if self._is(job_id, Phase.WAITING):
                if held and held + self._jobs[job_id].tokens > budget:
                    break  # nobody overtakes, or a large picture could wait for ever
                held += self._jobs[job_id].tokens
                chosen.append(job_id)
        return chosen

    def _to_compute(self) -> list[str]:
        """Image spans go first, within their share."""
        if any(job.phase is Phase.COMPUTING for job in self._jobs.values()):
            return []
        spans, pictures = self._spans(), self._pictures.order()
        order = spans + pictures if self._span_lead_s <= 0 else pictures + spans
        return [job_id for job_id in order if self._is(job_id, Phase.READY)][:1]

    def _spans(self) -> list[str]:
        return [job_id for job_id, job in self._jobs.items() if job.work is None]

    def _is(self, job_id: str, phase: Phase) -> bool:
        return self._jobs[job_id].phase is phase
