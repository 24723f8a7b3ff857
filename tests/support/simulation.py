"""The real admission and DiT scheduler, around a stand-in for the device, under a clock of their own."""

import heapq
import itertools
import random
from dataclasses import dataclass, field

from triton_omni.api.errors import Overloaded, Timeout
from triton_omni.coordinator.admission import Admission
from triton_omni.dit.scheduler import DitScheduler, Fail, Phase
from triton_omni.jobs.costs import Work

STEP_S, COPY_S = 0.04, 0.002


@dataclass(eq=False)
class Job:
    """A picture, or without steps an image span."""

    arrives: float = 0
    steps: int = 50
    timeout_s: float = 1e9
    priority: int = 0
    turn_s: float = STEP_S
    tokens: int = 0
    aborted_at: float | None = None
    then: object = None  # called with the job once it has ended
    endings: list = field(default_factory=list)
    ended: float | None = None
    step: int = 0
    turns: int = 0

    @property
    def work(self):
        return Work(16, 10, self.steps, self.steps)

    @property
    def latency(self):
        return self.ended - self.arrives

    @property
    def delivered(self):
        return self.endings == ["done"]


class Simulation:
    def __init__(self, *, coordinated=True, noise=0.0, seed=0):
        """Without `coordinated`, the stage is alone, as one that many fronts share nearly is."""
        self.now, self.jobs, self.computing = 0.0, {}, None
        self.scheduler, self.admission = DitScheduler(), Admission(10**6, 10**6, 1) if coordinated else None
        self._events, self._order, self._last_lap = [], itertools.count(), (0, False)
        self._dice, self._noise = random.Random(seed), noise

    def add(self, job):
        self.jobs[name := str(len(self.jobs))] = job
        self._at(job.arrives, self._arrive, name)
        if job.aborted_at is not None:
            self._at(job.aborted_at, self._abort, name)
        return job

    def run(self, jobs=(), check=lambda: None):
        jobs = list(map(self.add, jobs))
        while self._events:
            if (deadline := self.scheduler.next_deadline) < self._events[0][0]:
                self.now = max(self.now, deadline)
            else:
                self.now, _, action, name = heapq.heappop(self._events)
                action(name)
            for decision in self.scheduler.advance(self.now):
                self._carry_out(decision)
            check()
        return jobs

    def _at(self, when, action, name):
        heapq.heappush(self._events, (max(when, self.now), next(self._order), action, name))

    def _arrive(self, name):
        job = self.jobs[name]
        deadline = self.now + job.timeout_s
        if not job.steps:
            return self.scheduler.add_span(name, deadline)
        if self.admission:
            self.admission.admit([name], True)
            try:
                self.admission.queue_pictures([name], job.work, job.priority, deadline, self.now)
            except Overloaded:
                return self._end(name, "refused")
        return self.scheduler.add_picture(name, deadline, job.work, job.tokens, job.priority)

    def _abort(self, name):
        if name in self.scheduler and not self.jobs[name].endings:
            self.scheduler.abort(name)
            self._end(name, "aborted")

    def _carry_out(self, decision):
        name, job = decision.job_id, self.jobs[decision.job_id]
        if isinstance(decision, Fail):
            self._end(name, "timeout" if isinstance(decision.error, Timeout) else "refused")
            return
        assert not job.endings
        if decision.phase is Phase.LOADING:
            self._at(self.now + COPY_S, self._loaded, name)
            return
        assert self.computing is None
        self.computing, job.turns = self.now, job.turns + 1
        seconds = job.turn_s * self._dice.uniform(1 - self._noise, 1 + self._noise)
        self._at(self.now + (seconds if job.step < job.steps or not job.steps else 0), self._computed, name)

    def _loaded(self, name):
        (self.scheduler.released if self.jobs[name].endings else self.scheduler.ready)(name)

    def _computed(self, name):
        job = self.jobs[name]
        # The stage learns a turn's time one turn late.
        (seconds, for_span), self._last_lap = self._last_lap, (self.now - self.computing, not job.steps)
        self.scheduler.charge(seconds, for_span=for_span)
        self.computing = None
        if job.endings:
            self.scheduler.released(name)
        elif job.step < job.steps:
            job.step += 1
            self.scheduler.ready(name, job.step)
            if self.admission:
                self.admission.pictures.advance(name, job.step)
        else:
            self.scheduler.saving(name)
            self._at(self.now + COPY_S, self._saved, name)

    def _saved(self, name):
        job = self.jobs[name]
        if job.endings:
            self.scheduler.released(name)
            return
        self.scheduler.finished(name, {"denoise": job.steps * job.turn_s, "vae": 0})
        if self.admission and job.steps:
            self.admission.pictures.costs.record(job.work, job.steps * job.turn_s, 0)
        self._end(name, "done")

    def _end(self, name, how):
        job = self.jobs[name]
        job.endings.append(how)
        job.ended = self.now
        if self.admission and job.steps:
            self.admission.leave(name)
        if job.then:
            job.then(job)
