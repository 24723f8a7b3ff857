"""What a job's logits go through before they are sampled, in vLLM's order, and its log-probabilities.

Every kernel here sees one job's row, so no neighbour can change its shape.
"""

import math
import time
from collections import Counter
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np
import torch
from llguidance import LLTokenizer
from torch import Tensor

from triton_omni.bagel.files.grammar import Matcher
from triton_omni.device.copies import Download, upload
from triton_omni.jobs.messages import Logprobs, SamplingParams
from triton_omni.runtime.threads import in_thread

_LEAST_LOGPROB = -9999.0
_LARGEST_LOGIT = torch.finfo(torch.float32).max


class Choice(NamedTuple):
    """A token on its way to the host: its id and the likeliest ids, then any log-probabilities of those."""

    number: int  # of its draw
    values: Download

    def token(self) -> int:
        return int(self.values.wait()[0])

    def logprobs(self) -> tuple[Logprobs, ...]:
        """Return its entry for `Tokens.logprobs`, or none. A token that the grammar forbids is not listed."""
        values = self.values.wait().tolist()
        if not (count := len(values) // 2):
            return ()
        ids, (chosen, *others) = map(int, values[1:count]), values[count:]
        top = sorted((-value, id) for id, value in zip(ids, others, strict=True) if value > -math.inf)
        listed = tuple((id, max(_LEAST_LOGPROB, -negated)) for negated, id in top)
        return (Logprobs(max(_LEAST_LOGPROB, chosen), listed),)


class LogitsProcessor:
    """One job's state, on the thread that samples. For each token, call `is_ready`, `process` and `record`.

    Penalties and masks need the last token on the host. It is awaited only after the next forward pass has
    been queued, so the device stays busy. A mask is computed on a thread of its own.
    """

    def __init__(self, params: SamplingParams, vocabulary: LLTokenizer) -> None:
        self._params, self._next_draw = params, params.first_draw
        self._penalties = _Penalties(params) if params.logit_bias or _penalises(params) else None
        self._logprobs: Tensor | None = None
        self._matcher: Matcher | None = None
        self.latest: Choice | None = None
        self.mask: Future[bytes] | None = None  # for the next token
        if params.grammar:
            self._start_mask(vocabulary)

    @classmethod
    def of(cls, params: SamplingParams | None, vocabulary: LLTokenizer) -> "LogitsProcessor | None":
        """Return None for a job that needs none, which then pays nothing."""
        if params is None:
            return None
        changes = params.grammar or params.logit_bias or _penalises(params) or _cuts(params)
        return cls(params, vocabulary) if changes or params.top_logprobs is not None else None

    def await_token(self) -> None:
        """Wait for the device, if the next mask does."""
        if self.mask and self.latest:
            self.latest.token()

    def is_ready(self, number: int, until: float) -> bool:
        """Wait for the mask of draw `number`. Once a draw has been missed, no later one is ready."""
        if number != self._next_draw or self.mask is None:
            return number == self._next_draw
        return bool(wait([self.mask], until - time.monotonic()).done) and not self.mask.exception()

    def process(self, logits: Tensor) -> Tensor:
        params, row = self._params, logits.to(torch.float32, copy=True)
        if self.mask:
            bits = np.unpackbits(~np.frombuffer(self.mask.result(), np.uint8), bitorder="little")
            row.masked_fill_(upload(torch.from_numpy(bits[: len(row)].view(bool)), row.device), -math.inf)
        if params.top_logprobs is not None:
            self._logprobs = row.log_softmax(0)
        if self._matcher and (closer := self._matcher.closer) is not None:
            # A model that wants to end could otherwise only go on in its string or number until `max_tokens`.
            row[closer] = torch.maximum(row[closer], logits[self._matcher.end])
        if self._penalties:
            if self.latest and _penalises(params):
                self._penalties.count(self.latest.token())
            self._penalties.apply(row)
        if _cuts(params):
            row.masked_fill_(row - row.max() < params.temperature * math.log(params.min_p), -math.inf)
        return row

    def record(self, token: Tensor) -> None:
        """Take the token that was sampled from the processed row, as a tensor of one id."""
        values, logprobs, self._logprobs = token, self._logprobs, None
        if logprobs is not None:
            likeliest = logprobs.topk(min(self._params.top_logprobs or 0, len(logprobs))).indices
            ids = torch.cat([token, likeliest])
            values = torch.cat([ids.float(), logprobs[ids]])  # float32 holds any id exactly
        self.latest = Choice(self._next_draw, Download(values))
        self._next_draw += 1
        if self.mask:
            self._start_mask()

    def _start_mask(self, vocabulary: LLTokenizer | None = None) -> None:
        latest = self.latest

        def compute() -> bytes:
            if vocabulary is not None:
                self._matcher = Matcher(vocabulary, self._params.grammar)
            assert self._matcher
            return self._matcher.mask_after(latest.token() if latest else None)

        try:
            self.mask = in_thread("ar-mask", compute)
        except RuntimeError as error:  # no thread could be started, which must fail no other job
            self.mask = Future()
            self.mask.set_exception(error)


class _Penalties:
    """The bias and the penalties, as a table with a row for each token that they change."""

    def __init__(self, params: SamplingParams) -> None:
        self._params, self._counts = params, Counter(params.earlier_ids)
        biases, seen = dict(params.logit_bias), {*params.prompt_ids, *self._counts}
        self._rows = {id: row for row, id in enumerate(biases.keys() | seen)}
        rows = [(id, biases.get(id, 0), *self._penalties_of(id, id in seen)) for id in self._rows]
        self._table = np.array(rows, np.float64).reshape(-1, 4)

    def _penalties_of(self, token: int, seen: bool) -> tuple[float, float]:
        """Return the factor for repetition, and what is subtracted for frequency and presence."""
        params, count = self._params, self._counts[token]
        subtracted = params.frequency_penalty * count + params.presence_penalty * (count > 0)
        return params.repetition_penalty if seen else 1, subtracted

    def count(self, token: int) -> None:
        self._counts[token] += 1
        if token not in self._rows:
            self._rows[token] = len(self._table)
            self._table = np.vstack([self._table, (token, 0, 1, 0)])
        self._table[self._rows[token], 2:] = self._penalties_of(token, seen=True)

    def apply(self, row: Tensor) -> None:
        ids, bias, factor, subtracted = upload(torch.from_numpy(self._table), row.device).unbind(1)
        ids = ids.long()
        biased = row[ids] + bias
        penalised = torch.where(biased > 0, biased / factor, biased * factor) - subtracted
        # An extreme factor must neither overflow nor make an allowed token look forbidden.
        finite = penalised.clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        row.index_copy_(0, ids, torch.where(biased.isinf(), biased, finite).float())


def _penalises(params: SamplingParams) -> bool:
    return bool(params.frequency_penalty or params.presence_penalty or params.repetition_penalty != 1)


def _cuts(params: SamplingParams) -> bool:
    return bool(params.min_p and params.temperature)
