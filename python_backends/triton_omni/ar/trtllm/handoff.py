"""What passes between a job and a library's executor: the prefix going in, and the receipt coming out.

The executor's thread calls in here, and one exception would end it for every request. So a fault is written
on the job's hand-off, where the job finds it before it releases anything.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from triton_omni.api.errors import Reason, StageFailed
from triton_omni.ar.sampling import sample
from triton_omni.ar.trtllm.kv_pool import TrtllmKvPool, key_shift
from triton_omni.runtime.jobs import SamplingParams, TextJob
from triton_omni.runtime.ticket import slot_count

_PLACEHOLDER = 0  # stands for a slot of the prefix; it is never embedded


@dataclass(frozen=True)
class Receipt:
    """Proof that a request's KV has left the pool. A finished generation proves nothing."""

    tokens: tuple[int, ...]  # the prompt and all that was decoded
    kv: Tensor


class Handoff:
    """One job, as the executor sees it. `notify` is called once there is a receipt or a fault."""

    def __init__(self, job: TextJob, prefix: list[Tensor], notify: Callable[[], object]) -> None:
        self.prefix_slots = slot_count(job.prefix)
        self.prompt = (_PLACEHOLDER,) * self.prefix_slots + job.ids
        # The library cannot prefill without sampling.
        self.decoding = job.decoding or SamplingParams(max_tokens=1)
        self.receipt: Receipt | None = None
        self._prefix, self._shift, self._notify = prefix, key_shift(job.prefix), notify
        self._wants_kv = job.publish_key is not None
        self._fault: Exception | None = None
        self._matched = False
        self._draws = 0
        self.answered = False  # the library has sent its last response

    # On the executor's thread

    def match(self, reused: int) -> int:
        """How many slots will be loaded, given that the library found `reused` in its own cache."""
        if reused:
            self._fail(StageFailed(f"foreign KV: the engine reused {reused} tokens of another request"))
            return 0
        self._matched = True
        return self.prefix_slots

    def load(self, pool: TrtllmKvPool, blocks: Sequence[int]) -> None:
        if self._matched and self._prefix:
            with self._guard():
                pool.write(blocks, self._prefix, self._shift)
                self._prefix = []

    def choose(self, logits: Tensor, tokens: Sequence[Sequence[int]]) -> None:
        """Leave one token possible: the library's own sampler has one generator for all requests."""
        with self._guard():
            draw = len(tokens[0]) - len(self.prompt)
            chosen = sample(logits.flatten(), self.decoding, self.decoding.first_draw + draw)
            logits.fill_(-float("inf")).index_fill_(-1, chosen[None], 0)
            self._draws = draw + 1

    def extract(self, pool: TrtllmKvPool, blocks: Sequence[int], tokens: Sequence[int]) -> None:
        """The last token has no KV. After an error others may lack it too, so the job has the last word."""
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
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        self._fault = self._fault or error
        self._notify()

    # On the job's side

    def verify(self, decoded: int) -> None:
        """Raise unless the first `decoded` tokens were conditioned on the prefix, and drawn as asked."""
        if self._fault:
            raise self._fault
        if not self._matched or self._prefix:
            raise StageFailed(
                "missing KV: the engine ran the job without its prefix from the connector", Reason.KV_LOST
            )
        if self.decoding.temperature and self._draws < decoded:
            raise StageFailed("the engine chose a token without the request's temperature and seed")

    def confirmed_kv(self, decoded: Sequence[int]) -> Tensor:
        self.verify(len(decoded))
        if self.receipt is None:
            raise StageFailed(
                "missing KV: the engine finished the job but gave no receipt for its KV", Reason.KV_LOST
            )
        if self.receipt.tokens != (*self.prompt, *decoded):
            raise StageFailed("foreign KV: the engine's receipt is for other tokens than it returned")
        return self.receipt.kv


class HandoffRegistry:
    """The open hand-offs, by the number of their salt. A request that has none is left alone."""

    def __init__(self) -> None:
        self.pool_tensor: Tensor | None = None  # as the library registers it
        self.pool: TrtllmKvPool | None = None  # until the library has started
        self.library_records: dict[int, object] = {}  # its copy of each request's tokens and blocks, by id
        self._open: dict[int, Handoff] = {}
        self._quiet_since: float | None = None

    @property
    def silent_s(self) -> float:
        """How long the executor has had work and not stirred. A job that gives up does not reset this."""
        since = self._quiet_since
        return 0.0 if since is None else time.monotonic() - since

    def note_progress(self) -> None:
        self._quiet_since = time.monotonic() if self._open else None

    @contextmanager
    def offering(self, salt_id: int, handoff: Handoff) -> Iterator[None]:
        """The job withdraws its own hand-off, as an aborted request may get no callback at all."""
        self._open[salt_id] = handoff
        self._quiet_since = self._quiet_since or time.monotonic()
        try:
            yield
        finally:
            del self._open[salt_id]
            if handoff.answered:
                self.note_progress()

    def match(self, salt_id: int, reused: int) -> int:
        handoff = self._open.get(salt_id)
        return handoff.match(reused) if handoff else 0

    def load(self, salt_id: int, blocks: Sequence[int]) -> None:
        if self.pool and (handoff := self._open.get(salt_id)):
            handoff.load(self.pool, blocks)

    def extract(self, salt_id: int, blocks: Sequence[int], tokens: Sequence[int]) -> None:
        if self.pool and (handoff := self._open.get(salt_id)):
            handoff.extract(self.pool, blocks, tokens)
