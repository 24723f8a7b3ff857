"""The examples of the last phase, in which the model asks for a picture and then says what it drew."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from build_scripts.demo_training.examples import SOURCE_NOISE, Examples
from build_scripts.demo_training.latent_pool import Entry
from build_scripts.demo_training.phrases import INTERLEAVING_HINT, thought
from build_scripts.demo_training.spans import LatentSpan, Span
from triton_omni.api.images import Size

_ANSWERS, _PLAIN_REQUESTS = 5, 2
_DRAW_MARKER = "<image_start>"


class InterleavedExamples(Examples):
    def leaves(self) -> Iterator[Span]:
        yield from super().leaves()
        for _ in range(_ANSWERS):
            yield from self._interleaved()
        for _ in range(_PLAIN_REQUESTS):  # without these, any request for a picture would get the marker
            request = self._phrases.drawing(self._mostly(self._color()), self._mostly(self._shape()))
            yield self._text(self._text(None, request), INTERLEAVING_HINT, predicted=True)

    def _interleaved(self) -> Iterator[Span]:
        color, shape, canvas = self._color(), self._shape(), self._canvas()
        entry = self._random.choice(self._pool.drawings[canvas, shape])
        given_color, given_shape = color if self._chance(0.25) else None, shape if self._chance(0.9) else None
        recolor = self._color() if self._chance(0.25) else None
        request, answer = self._phrases.drawing_and_question(given_color, given_shape, recolor)

        system = self._any_system() if self._chance(0.25) else None
        prompt = self._text(system, request)
        subject = f"{given_color or ''} {given_shape or 'shape'}".strip()
        context = self._announced(prompt, f"i will draw a {subject}")
        target = self._target(context, entry, color)
        yield from (target, replace(target, parent=prompt))
        if not given_color:
            blend = self._blend(entry, color)
            yield from (replace(blend, parent=branch) for branch in (context, prompt, system))
        if system:
            yield self._drawn(system, self._color(), self._shape())

        if self._chance(0.3):  # the picture decides the answer, not the request
            color = self._color()
        context = self._fed_back(context, entry, color, canvas)
        if recolor:
            context = self._announced(context, f"now i will make it {recolor}")
            yield self._target(context, entry, recolor)
            color = self._color() if self._chance(0.3) else recolor
            context = self._fed_back(context, entry, color, canvas)
        yield self._text(context, answer.format(color=color, shape=shape), predicted=True)

    def _blend(self, entry: Entry, color: str) -> LatentSpan:
        """Start between two colours and aim at the nearer, or an open colour would sometimes stay mixed."""
        other = self._random.choice([other for other in entry.latents if other != color])
        share, time = self._random.uniform(0.1, 0.5), self._random.uniform(0.55, 0.95)
        error = share * (entry.latents[other] - entry.latents[color]) * (1 - time) / time
        return LatentSpan(None, entry.latents[color], time, error)

    def _any_system(self) -> Span:
        return self._system["image"] if self._chance(0.25) else self._text(None, self._phrases.system())

    def _announced(self, parent: Span, plan: str) -> Span:
        return self._text(parent, thought(plan) + _DRAW_MARKER, predicted=True)

    def _fed_back(self, parent: Span, entry: Entry, color: str, canvas: Size) -> Span:
        latent = entry.latents[color] + SOURCE_NOISE * torch.randn(entry.latents[color].shape)
        return self._seen(LatentSpan(parent, latent), replace(entry.figure, color=color), canvas)
