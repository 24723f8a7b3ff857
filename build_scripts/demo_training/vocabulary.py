"""A byte-level BPE in Qwen2's style, in which every word of the training phrases is one token."""

import re
from collections.abc import Iterator
from random import Random

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from build_scripts.demo_training.phrases import Phrases, thought
from triton_omni.bagel.files.tokenizer import THINK_PROMPTS, Markers
from triton_omni.tools.demo.shapes import COLORS, RIDDLES, SHAPES

_MARKERS = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>")
_THINK_TAGS = ("<think>", "</think>")
_QWEN2_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_CORPUS_ROUNDS = 1500


def train_tokenizer(size: int, seed: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    # The model writes in lower case too, so its own text comes back as the same ids.
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_QWEN2_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size - len(_MARKERS) - len(_THINK_TAGS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_corpus(Random(seed)), trainer)
    tokenizer.add_special_tokens(list(_MARKERS))
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in _THINK_TAGS])
    return tokenizer


def markers_of(tokenizer: Tokenizer) -> Markers:
    return Markers(*tokenizer.encode("".join(_MARKERS)).ids)


def _corpus(random: Random) -> Iterator[str]:
    phrases = Phrases(random, noisy=False)
    for _ in range(_CORPUS_ROUNDS):
        color, shape, thing = random.choice(list(COLORS)), random.choice(SHAPES), random.choice(list(RIDDLES))
        yield phrases.drawing(color, shape)
        yield phrases.riddle(thing, shape)
        yield phrases.edit(color, shape, color)
        yield from phrases.question(color, shape)
        yield from phrases.chat()
        for text in (
            thought(f"a {color} {shape}", thing, color),
            random.choice(list(THINK_PROMPTS.values())),
        ):
            yield from re.split("|".join(_THINK_TAGS), text)
