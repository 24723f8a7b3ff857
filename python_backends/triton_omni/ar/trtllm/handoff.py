"""The hand-off between a job and TensorRT-LLM's executor: the prefix goes in, and a receipt for KV comes out.

The executor's thread calls this code, and one exception would end that thread for every request. So a fault
is recorded on the job's hand-off, where the job finds it before it releases anything.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from triton_omni.api.errors import InvalidArgument, Reason, StageFailed
from triton_omni.ar.contract import Draw, Sampler
from triton_omni.ar.processor import Choice, LogitsProcessor
from triton_omni.ar.sampling import SAMPLED_ROWS, sample_step
from triton_omni.ar.trtllm.kv_pool import TrtllmKvPool, key_shift
from triton_omni.device.copies import Download
from triton_omni.jobs.messages import Logprobs, SamplingParams, TextJob
from triton_omni.jobs.ticket import slot_count

_PLACEHOLDER = 0  # stands for a slot of the prefix; it is never embedded
# The library cannot leave a job out of a step, so all wait for its mask. A job may make them wait so long
# at once, and earns that back by so much for each token.
_MASK_WAIT_S, _MASK_WAIT_PER_TOKEN_S = 1.0, 0.01
_SLOW_MASKS = "the answer's constraint is too large or too complex: its masks would hold up other requests"


@dataclass(frozen=True)
class Receipt:
    """Proof that a request's KV was copied out of the pool, which a finished generation does not prove."""

    tokens: tuple[int, ...]  # the prompt and all that was decoded
    kv: Tensor


class Handoff:
    """One job, as the executor sees it. `notify` is called once there is a receipt or a fault."""

    def __init__(
        self,
        job: TextJob,
        processor: LogitsProcessor | None,
        prefix: list[Tensor],
        notify: Callable[[], object],
    ) -> None:
        self.prefix_slots = slot_count(job.prefix)
        self.prompt = (_PLACEHOLDER,) * self.prefix_slots + job.ids
        # The library cannot prefill without sampling.
        self.sampler = Sampler(job.decoding or SamplingParams(max_tokens=1))
        self.processor, self._patience_s = processor, _MASK_WAIT_S
        self.is_sampled_here = bool(processor or self.sampler.params.temperature)
        self.logprobs: list[Logprobs] = []  # of the verified tokens
        self.receipt: Receipt | None = None
        self._prefix, self._shift, self._notify = prefix, key_shift(job.prefix), notify
        self._wants_kv = job.publish_key is not None
        self._fault: Exception | None = None
        self._matched, self._lacks_prefix = False, bool(prefix)
        self._draws = 0
        # A step's tokens and this job's row in them, or what its processor made of the step.
        self._choices: deque[tuple[Download, int] | Choice | BaseException] = deque()
        self.answered = False  # the library has sent its last response

    # On the executor's thread

    def match(self, reused: int) -> int:
        """Return how many slots will be loaded. `reused` is what the library found in its own cache."""
        if reused:
            self.fail(StageFailed(f"foreign KV: the engine reused {reused} tokens of another request"))
            return 0
        self._matched = True
        return self.prefix_slots

    def load(self, pool: TrtllmKvPool, blocks: Sequence[int]) -> None:
        if self._matched and (prefix := self._prefix):
            with self._guard():
                pool.write(blocks, prefix, self._shift)
                self._prefix, self._lacks_prefix = [], False

    def next_draw(self) -> Draw:
        """Draws are counted here, as with overlap the library's list of tokens is one step behind."""
        self._draws += 1
        return self.sampler.prepare(self._draws - 1)

    def ready_processor(self, draw: Draw) -> LogitsProcessor | None:
        """Wait for the job's mask. Without it, the job fails at this token, unless it has ended before."""
        if not (processor := self.processor):
            return None
        processor.await_token()
        began = time.monotonic()
        if processor.is_ready(draw.number, began + self._patience_s):
            earned = _MASK_WAIT_PER_TOKEN_S - (time.monotonic() - began)
            self._patience_s = min(self._patience_s + earned, _MASK_WAIT_S)
            return processor
        error = processor.mask.exception() if processor.mask and processor.mask.done() else None
        self._choices.append(error or InvalidArgument(_SLOW_MASKS))
        self.processor = None
        return None

    def expect(self, tokens: Download, row: int) -> None:
        self._choices.append((self.processor and self.processor.latest) or (tokens, row))

    def extract(self, pool: TrtllmKvPool, blocks: Sequence[int], tokens: Sequence[int]) -> None:
        """Copy out the KV of all tokens but the last. An error may leave it short, so the job checks it."""
        if self._wants_kv:
            with self._guard():
                kv = pool.read(blocks, range(self.prefix_slots, len(tokens) - 1), self._shift)
                self.receipt = Receipt(tuple(tokens), kv)
                self._notify()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        self._fault = self._fault or error
        self._notify()

    # On the job's side

    def drop_prefix(self) -> None:
        """Free the prefix's device memory, as a failed job's traceback keeps its hand-off alive."""
        self._prefix = []

    def verify(self, decoded: Sequence[int]) -> None:
        """Raise unless all the tokens so far were conditioned on the prefix, and drawn as asked."""
        if self._fault:
            raise self._fault
        if not self._matched or self._lacks_prefix:
            raise StageFailed(
                "missing KV: the engine ran the job without its prefix from the connector", Reason.KV_LOST
            )
        for token in decoded[len(self.sampler.tokens) :]:
            if self.is_sampled_here and token != self._oldest_choice():
                raise StageFailed("the engine chose a token without the request's temperature and seed")
            self.sampler.accept(token)

    def _oldest_choice(self) -> int | None:
        if not self._choices:
            return None
        choice = self._choices.popleft()
        if isinstance(choice, BaseException):
            raise choice
        if isinstance(choice, Choice):
            self.logprobs += choice.logprobs()
            return choice.token()
        tokens, row = choice
        return int(tokens.wait()[row])  # it has arrived, as the library's own copy was queued behind it

    def confirmed_kv(self, decoded: Sequence[int]) -> Tensor:
        self.verify(decoded)
        if self.receipt is None:
            raise StageFailed(
                "missing KV: the engine finished the job but gave no receipt for its KV", Reason.KV_LOST
            )
        if self.receipt.tokens != (*self.prompt, *decoded):
            raise StageFailed("foreign KV: the engine's receipt is for other tokens than it returned")
        return self.receipt.kv


class HandoffRegistry:
    """The open hand-offs, by the id of their salt. Callbacks for any other request do nothing."""

    def __init__(self) -> None:
        self.pool_tensor: Tensor | None = None  # as the library registers it
        self.pool: TrtllmKvPool | None = None  # None until the library has started
        self.library_records: dict[int, object] = {}  # its copy of each request's tokens and blocks, by id
        self._open: dict[int, Handoff] = {}
        self._rows: dict[Handoff, Tensor] = {}  # views of the current step's logits
        self._quiet_since: float | None = None

    @property
    def silent_s(self) -> float:
        """How long the executor has had work but made no progress. An aborted job does not reset this."""
        since = self._quiet_since
        return 0.0 if since is None else time.monotonic() - since

    def note_progress(self) -> None:
        self._quiet_since = time.monotonic() if self._open else None

    @contextmanager
    def offering(self, salt_id: int, handoff: Handoff) -> Iterator[None]:
        """Register a hand-off. Its job removes it again, as an aborted request may get no callback."""
        self._open[salt_id] = handoff
        self._quiet_since = self._quiet_since or time.monotonic()
        try:
            yield
        finally:
            del self._open[salt_id]
            handoff.drop_prefix()
            if handoff.answered:
                self.note_progress()

    def match(self, salt_id: int, reused: int) -> int:
        handoff = self._open.get(salt_id)
        return handoff.match(reused) if handoff else 0

    def load(self, salt_id: int, blocks: Sequence[int]) -> None:
        if self.pool and (handoff := self._open.get(salt_id)):
            handoff.load(self.pool, blocks)

    def collect(self, handoff: Handoff, logits: Tensor) -> None:
        self._rows[handoff] = logits

    def choose(self) -> None:
        """Sample the step's collected rows together."""
        rows, self._rows = self._rows, {}
        if not rows:
            return
        try:
            draws = [handoff.next_draw() for handoff in rows]
            processors = [handoff.ready_processor(draw) for handoff, draw in zip(rows, draws, strict=True)]
            tokens = Download(_force_tokens([*rows.values()], draws, processors))
            for row, handoff in enumerate(rows):
                handoff.expect(tokens, row)
        except Exception as error:
            for handoff in rows:
                handoff.fail(error)

    def extract(self, salt_id: int, blocks: Sequence[int], tokens: Sequence[int]) -> None:
        if self.pool and (handoff := self._open.get(salt_id)):
            handoff.extract(self.pool, blocks, tokens)


@torch.inference_mode()
def _force_tokens(
    rows: Sequence[Tensor], draws: Sequence[Draw], processors: Sequence[LogitsProcessor | None]
) -> Tensor:
    """Sample here, and mask all other logits, as the library's sampler has one generator for all requests."""
    logits = torch.cat(list(rows)).flatten(1)
    tokens = sample_step(logits, draws, processors, SAMPLED_ROWS)
    for row, forced in zip(rows, logits.fill_(-torch.inf).scatter_(1, tokens[:, None], 0), strict=True):
        row.copy_(forced)
    return tokens
