"""An interleaved answer of three pictures, against the same rounds sent as separate requests."""

import json
import secrets
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from PIL import Image

from triton_omni.api.errors import SetupError
from triton_omni.api.images import encode
from triton_omni.api.result import Result, content_part
from triton_omni.client import Client
from triton_omni.pipeline import Pipeline
from triton_omni.tools.bench.report import Measurement
from triton_omni.tools.bench.target import PROMPT, BenchTarget, best_seconds

PICTURES = 3

_STEPS = 4
# Random weights never ask for a picture. So texts are drawn at random, and a common letter is the marker.
_RANDOM_TEXT: dict[str, Any] = {"max_tokens": 64, "temperature": 1000, "ignore_eos": True}


@dataclass(frozen=True)
class Question:
    server: Client | Pipeline
    source: bytes
    inputs: dict[str, Any]

    @classmethod
    def about(cls, server: Client | Pipeline, source: Image.Image, steps: int) -> "Question":
        text = server.generate(PROMPT, modality="text", seed=0, **_RANDOM_TEXT).text
        marker = Counter(text).most_common(1)[0][0]
        inputs = {"modality": "interleaved", "draw_marker": marker, "num_inference_steps": steps, "seed": 0}
        return cls(server, encode(source, "png"), inputs | _RANDOM_TEXT)

    def ask(self, **inputs: Any) -> Result:
        """Ask for the whole answer, with nothing cached."""
        return self._generate(PROMPT, PICTURES, secrets.token_hex(8), images=self.source, **inputs)

    def ask_each_round(self, answer: Result, *, cached: bool) -> None:
        """Send each round of `answer` with the earlier ones as its history."""
        self._generate(PROMPT, 1, salt := secrets.token_hex(8), images=self.source)
        for number in range(1, PICTURES):
            turns = {"user": (self.source, PROMPT), "assistant": answer.contents[: 2 * number]}
            messages = [
                {"role": role, "content": [content_part(part, "png") for part in parts]}
                for role, parts in turns.items()
            ]
            self._generate("", 1, salt if cached else secrets.token_hex(8), messages=json.dumps(messages))

    def _generate(self, text: str, pictures: int, salt: str, **inputs: Any) -> Result:
        result = self.server.generate(text, max_pictures=pictures, cache_salt=salt, **self.inputs, **inputs)
        if len(result.files) < pictures:
            raise SetupError(f"a random text lacks {self.inputs['draw_marker']!r}, so rounds cannot be timed")
        return result


def between_parts(answer: Result) -> Measurement:
    """Compare the time in which a later round neither decodes nor denoises with its spans and its VAE."""
    later = [each["timings_ms"] for each in answer.info["rounds"][1:]]
    between = sum(ms["total"] - ms["decode"] - ms["denoise"] for ms in later) / len(later)
    arithmetic = sum(ms["prefill"] + ms["vae"] for ms in later) / len(later)
    return Measurement("A round's time between parts, over its spans' and VAE's", between, arithmetic, "ms")


def compare(question: Question, repeats: int) -> Iterator[Measurement]:
    answers = [question.ask()]  # this one builds the kernels for these shapes
    whole, uncached, cached = best_seconds(
        repeats,
        lambda: answers.append(question.ask()),
        partial(question.ask_each_round, answers[0], cached=False),
        partial(question.ask_each_round, answers[0], cached=True),
    )
    yield Measurement(f"{PICTURES} rounds as requests, over one interleaved answer", uncached, whole, "s")
    yield Measurement("The same, when those requests share the span cache", cached, whole, "s")
    yield min(map(between_parts, answers[1:]), key=lambda measurement: measurement.value)


def interleaving(target: BenchTarget) -> Iterator[Measurement]:
    with target.serve(target.settings) as client:
        source = target.source().resize((target.half_side, target.half_side))
        yield from compare(Question.about(client, source, _STEPS), target.repeats)
