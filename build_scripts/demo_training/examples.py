"""The examples of one training step. They cover every skill, and every context that guidance uses."""

from collections.abc import Iterator
from dataclasses import replace
from random import Random

import torch
from PIL import Image
from tokenizers import Tokenizer

from build_scripts.demo_training.latent_pool import FULL, SMALLER, Entry, LatentPool, anywhere
from build_scripts.demo_training.phrases import Phrases, reason, thought
from build_scripts.demo_training.pictures import as_pixels, draw_roughly
from build_scripts.demo_training.spans import LatentSpan, Span, TextSpan, VitSpan
from build_scripts.demo_training.vocabulary import markers_of
from triton_omni.api.images import Size
from triton_omni.bagel.files.tokenizer import THINK_PROMPTS
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.bagel.spec.geometry import fit_for_vit
from triton_omni.tools.demo.shapes import COLORS, RIDDLES, SHAPES, Figure

_DRAWINGS, _THOUGHTS, _EDITED_SOURCES, _QUESTIONED_SOURCES = 14, 7, 5, 8
SOURCE_NOISE = 0.05  # This covers the VAE's posterior noise.


class Examples:
    def __init__(self, config: BagelConfig, tokenizer: Tokenizer, pool: LatentPool, random: Random) -> None:
        self._config, self._tokenizer, self._pool, self._random = config, tokenizer, pool, random
        self._markers = markers_of(tokenizer)
        self._phrases = Phrases(random)
        # Each step has one smaller size, so that pictures still batch well.
        self._smaller = random.choice(SMALLER)
        self._system = {kind: self._text(None, prompt) for kind, prompt in THINK_PROMPTS.items()}

    def leaves(self) -> Iterator[Span]:
        for context in (None, None, None, self._system["image"]):
            yield self._drawn(context, self._color(), self._shape())
        for _ in range(_DRAWINGS):
            yield self._drawing()
        for _ in range(_THOUGHTS):
            yield self._drawing_after_thought()
        for _ in range(_EDITED_SOURCES):
            yield from self._edits()
        for _ in range(_QUESTIONED_SOURCES):
            yield from self._answers()
        yield self._chat()

    def _drawing(self) -> Span:
        color, shape = self._color(), self._shape()
        if self._chance(0.07):
            # Without a thought a riddle gets any colour, so a right picture shows that the thought arrived.
            prompt = self._phrases.riddle(self._thing(), shape)
        else:
            prompt = self._phrases.drawing(self._mostly(color), self._mostly(shape))
        return self._drawn(
            self._text(self._system["image"] if self._chance(0.1) else None, prompt), color, shape
        )

    def _drawing_after_thought(self) -> Span:
        thing = self._thing() if self._chance(0.7) else None
        color, shape = RIDDLES[thing] if thing else self._color(), self._shape()
        if thing:
            prompt = self._phrases.riddle(thing, shape)
        else:
            prompt = self._phrases.drawing(self._mostly(color), self._mostly(shape))
        context = self._text(self._system["image"], prompt)
        if thing and self._chance(0.08):  # a transfer token can cut the thought short
            return self._drawn(self._text(context, f"<think>{reason(thing, color)}"), color, shape)
        if contrary := self._chance(0.2):  # where the two disagree, the thought wins
            color, shape = self._color(), self._shape()
        plan = self._text(context, thought(f"a {color} {shape}", thing, color), predicted=not contrary)
        return self._drawn(plan, color, shape)

    def _edits(self) -> Iterator[Span]:
        entry, old, canvas = self._source()
        shape = entry.figure.shape
        system = self._system["image"] if self._chance(0.2) else None
        # In a conversation, the request that drew the source comes before it.
        earlier = self._text(system, self._phrases.drawing(old, shape)) if self._chance(0.12) else system
        latent = entry.latents[old] + SOURCE_NOISE * torch.randn(entry.latents[old].shape)
        source = self._seen(LatentSpan(earlier, latent), replace(entry.figure, color=old), canvas)
        for color in self._random.sample(list(COLORS), 2):
            thing = self._thing(color) if system and self._chance(0.4) else None
            prompt = (
                self._phrases.edit_riddle(old, shape, thing)
                if thing
                else self._phrases.edit(old, shape, color)
            )
            context = self._text(source, prompt)
            if system and (thing or self._chance(0.85)):
                context = self._text(context, thought(f"make it {color}", thing, color), predicted=True)
            yield self._target(context, entry, color)
            if self._chance(0.3):
                yield self._target(self._text(earlier, prompt), entry, self._color() if thing else color)
        if self._chance(0.7):
            yield self._target(source, entry, self._color())

    def _answers(self) -> Iterator[Span]:
        canvas = self._canvas()
        figure = anywhere(self._random, canvas, self._shape())
        system = self._system["text"] if self._chance(0.12) else None
        asked_for = self._phrases.drawing(self._color(), self._shape())
        context: Span = self._seen(
            self._text(system, asked_for) if self._chance(0.05) else system, figure, canvas
        )
        for _ in range(2):
            question, answer = self._phrases.question(figure.color, figure.shape)
            if system:
                answer = thought(f"i see a {figure.color} {figure.shape}") + answer
            reply = self._text(self._text(context, question), answer, predicted=True)
            yield reply
            if self._chance(0.15):  # the next question follows up on this one
                context = reply

    def _chat(self) -> Span:
        question, answer = self._phrases.chat()
        if self._chance(0.2):
            asked = self._text(self._system["text"], question)
            return self._text(asked, thought("there is no picture") + answer, predicted=True)
        return self._text(self._text(None, question), answer, predicted=True)

    def _text(self, parent: Span | None, text: str, *, predicted: bool = False) -> TextSpan:
        ids = (self._markers.text_start, *self._tokenizer.encode(text).ids, self._markers.text_end)
        return TextSpan(parent, ids, predicted)

    def _seen(self, parent: Span | None, figure: Figure, canvas: Size) -> VitSpan:
        picture = draw_roughly(figure, self._random).crop((0, 0, *canvas))
        resized = picture.resize(fit_for_vit(canvas, self._config), Image.Resampling.BICUBIC)
        return VitSpan(parent, as_pixels([resized])[0])

    def _drawn(self, parent: Span | None, color: str, shape: str) -> LatentSpan:
        return self._target(parent, self._random.choice(self._pool.drawings[self._canvas(), shape]), color)

    def _target(self, parent: Span | None, entry: Entry, color: str) -> LatentSpan:
        # The context matters most where there is little but noise, so those times are favoured.
        time = (
            self._random.uniform(0.85, 1.02) if self._chance(0.35) else self._random.uniform(0.01, 1) ** 0.7
        )
        return LatentSpan(parent, entry.latents[color], min(time, 1))

    def _source(self) -> tuple[Entry, str, Size]:
        canvas = self._canvas()
        return self._random.choice(self._pool.sources[canvas, self._shape()]), self._color(), canvas

    def _canvas(self) -> Size:
        return self._smaller if self._chance(0.15) else FULL

    def _color(self) -> str:
        return self._random.choice(list(COLORS))

    def _shape(self) -> str:
        return self._random.choice(SHAPES)

    def _thing(self, color: str | None = None) -> str:
        return self._random.choice([thing for thing, its in RIDDLES.items() if color in (None, its)])

    def _mostly(self, word: str) -> str | None:
        return None if self._chance(0.05) else word

    def _chance(self, probability: float) -> bool:
        return self._random.random() < probability
