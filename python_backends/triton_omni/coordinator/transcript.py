"""One text of an answer, which one or two AR jobs decode."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from triton_omni.api.json_inputs import read_logit_bias
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.coordinator.detokenizer import Detokenizer
from triton_omni.coordinator.plan import RequestPlan
from triton_omni.coordinator.progress import PartProgress
from triton_omni.coordinator.thoughts import ThoughtParser
from triton_omni.jobs.messages import Logprobs, SamplingParams, Tokens


class Transcript:
    def __init__(
        self,
        plan: RequestPlan,
        tokenizer: Tokenizer,
        progress: PartProgress,
        first_draw: int,
        prompt_ids: tuple[int, ...],
    ) -> None:
        """`first_draw` follows the earlier texts' draws, so that no two texts share random numbers."""
        self._plan, self._progress, self._first_draw, request = plan, progress, first_draw, plan.request
        self._tokenizer, self._prompt_ids = tokenizer, prompt_ids
        stop = () if request.modality == "image" else request.stop
        self._detokenizer = Detokenizer(tokenizer, stop, request.think, request.answer_prefix)
        self._natural_end = () if request.ignore_eos else (tokenizer.markers.text_end,)
        self.ids = self._detokenizer.ids  # without the closing marker
        self.logprobs: list[dict[str, Any]] = []  # OpenAI's entry for each of them, if the request asks
        self.finish_reason = "stop"
        progress.begin_text()

    @property
    def met_stop_string(self) -> bool:
        return self._detokenizer.stopped

    def count_thought_tokens(self) -> int:
        """Count the tokens before the answer, tags included. Where a picture is the answer, that is all."""
        request = self._plan.request
        if request.draws:
            return len(self.ids)
        parser, has_thought = ThoughtParser(request.think, request.answer_prefix), False
        for index, token in enumerate(self.ids):
            split = parser.split(self._tokenizer.decode([token]), final=index == len(self.ids) - 1)
            has_thought |= bool(split.tagged)
            if split.answer:
                return index if has_thought else 0
        return len(self.ids)

    def sampling(self, other_stop_ids: Sequence[int] = ()) -> SamplingParams:
        """The parameters of a job that goes on from here."""
        request, so_far = self._plan.request, len(self.ids)
        return SamplingParams(
            max_tokens=self._plan.max_tokens - so_far,
            stop_ids=(*self._natural_end, *other_stop_ids),
            temperature=request.temperature,
            top_p=request.top_p,
            top_k=request.top_k,
            seed=self._plan.seed,
            first_draw=self._first_draw + so_far,
            min_p=request.min_p,
            logit_bias=tuple(read_logit_bias(request.logit_bias).items()),
            frequency_penalty=request.frequency_penalty,
            presence_penalty=request.presence_penalty,
            repetition_penalty=request.repetition_penalty,
            prompt_ids=self._prompt_ids,
            earlier_ids=tuple(self.ids),
            top_logprobs=request.top_logprobs if request.logprobs else None,
            grammar=self._plan.grammar,
        )

    def add(self, tokens: Tokens, sampling: SamplingParams) -> None:
        text, entries = "", []
        for token, logprobs in zip_longest(tokens.ids, tokens.logprobs):
            if token not in self._natural_end and not self.met_stop_string:
                text += self._detokenizer.add(token)
                entries += [self._entry(token, logprobs)] if logprobs else []
        self.logprobs += entries
        self._progress.text(text, entries)
        self.finish_reason = (
            "stop" if self.met_stop_string or tokens.ids[-1] in sampling.stop_ids else "length"
        )

    def finish(self) -> str:
        """Send what was held back, and return the whole text."""
        self._progress.end_text(self._detokenizer.finish())
        return self._detokenizer.text

    def _entry(self, token: int, logprobs: Logprobs) -> dict[str, Any]:
        def spelled(token: int, logprob: float) -> dict[str, Any]:
            data = self._tokenizer.spell(token)
            return {"token": data.decode(errors="replace"), "logprob": logprob, "bytes": list(data)}

        return {**spelled(token, logprobs.chosen), "top_logprobs": [spelled(*each) for each in logprobs.top]}
