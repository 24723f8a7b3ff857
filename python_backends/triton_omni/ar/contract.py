"""What every engine does alike with a `TextJob`: check it, and account for its time."""

from collections import defaultdict

from triton_omni.jobs.messages import TextJob


def why_unrunnable(job: TextJob, vocabulary: int) -> str | None:
    """Ask before a job enters a step, where it would fail its neighbours too."""
    known = job.ids and min(job.ids) >= 0 and max(job.ids) < vocabulary
    if not known or (job.decoding and job.decoding.max_tokens < 1):
        return "a job needs ids that the model has, and max_tokens > 0"
    return None


class PhaseTimer:
    """A job's seconds by activity. It starts in the queue."""

    def __init__(self, now: float) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._activity, self._since = "queue", now

    def begin(self, activity: str, now: float) -> None:
        """Charge the time so far to the last activity, and begin `activity`."""
        self.seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now
