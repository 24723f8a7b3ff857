"""What both engines do with a `TextJob`: they validate it, sample for it, and account for its time."""

from collections import defaultdict
from typing import NamedTuple

from triton_omni.jobs.messages import SamplingParams, TextJob

TRANSFER_TIMEOUT_S = 30  # for one load or save of KV


def why_unrunnable(job: TextJob, vocabulary: int) -> str | None:
    """Say why a job cannot run, if so. Call this first, as a bad job in a step would fail the others."""
    params = job.decoding or SamplingParams(max_tokens=1)
    ids = (*job.ids, *params.prompt_ids, *params.earlier_ids, *(id for id, _ in params.logit_bias))
    if not job.ids or min(ids) < 0 or max(ids) >= vocabulary or params.max_tokens < 1:
        return "a job needs ids that the model has, and max_tokens > 0"
    if not (0 <= params.min_p <= 1 and params.repetition_penalty > 0 and (params.top_logprobs or 0) >= 0):
        return "a job needs min_p from 0 to 1, repetition_penalty > 0, and top_logprobs >= 0"
    return None


class Draw(NamedTuple):
    """All that `sampling.sample_rows` needs to pick one token from a row of logits."""

    params: SamplingParams
    number: int  # of the random number, among those of the request's seed


class Sampler:
    """One job's sampling. An engine prepares a token when it launches a step, and accepts it afterwards.

    Steps overlap, so `tokens` may be two behind the one that is being prepared.
    """

    def __init__(self, params: SamplingParams) -> None:
        self.params = params
        self.tokens: list[int] = []

    def prepare(self, index: int) -> Draw:
        """Describe the job's token number `index`. This changes nothing, as the step may not be launched."""
        return Draw(self.params, self.params.first_draw + index)

    def accept(self, token: int) -> None:
        self.tokens.append(token)

    @property
    def has_ended(self) -> bool:
        stopped = bool(self.tokens) and self.tokens[-1] in self.params.stop_ids
        return stopped or len(self.tokens) == self.params.max_tokens


class PhaseTimer:
    """Adds up a job's seconds by activity. The first activity is waiting in the queue."""

    def __init__(self, now: float) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self._activity, self._since = "queue", now

    def begin(self, activity: str, now: float) -> None:
        """Charge the time so far to the last activity, and begin `activity`."""
        self.seconds[self._activity] += now - self._since
        self._activity, self._since = activity, now
