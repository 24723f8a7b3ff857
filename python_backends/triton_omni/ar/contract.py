"""What both engines do with a `TextJob`: they validate it, and account for its time."""

from collections import defaultdict

from triton_omni.jobs.messages import TextJob


def why_unrunnable(job: TextJob, vocabulary: int) -> str | None:
    """Say why a job cannot run, if so. Call this first, as a bad job in a step would fail the others."""
    known = job.ids and min(job.ids) >= 0 and max(job.ids) < vocabulary
    if not known or (job.decoding and job.decoding.max_tokens < 1):
        return "a job needs ids that the model has, and max_tokens > 0"
    return None


class PhaseTimer:
    """Adds up a job's seconds by activity. The first activity is waiting in the queue."""

    def __init__(self, now: float) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._activity, self._since = "queue", now

    def begin(self, activity: str, now: float) -> None:
        """Charge the time so far to the last activity, and begin `activity`."""
        self.seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now
