"""Converts text to token ids and back, and finds the marker tokens that open and close a span."""

from collections.abc import Iterable
from typing import NamedTuple

import tokenizers

from triton_omni.api.errors import SetupError, quote
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer_files import StoredTokenizer

# The system prompts that BAGEL was trained to think with, from ByteDance-Seed/Bagel (Apache-2.0).
# They are model data: every character counts, the space before each line break too.
THINK_PROMPTS = {
    "image": "You should first think about the planning process in the mind and then generate the image. \n"
    "The planning process is enclosed within <think> </think> tags, "
    "i.e. <think> planning process here </think> image here",
    "text": "You should first think about the reasoning process in the mind and then provide the user with "
    "the answer. \nThe reasoning process is enclosed within <think> </think> tags, "
    "i.e. <think> reasoning process here </think> answer here",
}

THOUGHT_OPENING, THOUGHT_CLOSING = "<think>", "</think>"

MARKER_NAMES = ("<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>")

# Byte-level BPE spells printable bytes as themselves, and the others in order from U+0100.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Markers(NamedTuple):
    text_start: int
    text_end: int
    image_start: int
    image_end: int


class Tokenizer:
    def __init__(self, checkpoint: Checkpoint) -> None:
        stored = checkpoint.tokenizer
        self._with_markers, self._literal = _load(stored), _load(stored)
        self._literal.encode_special_tokens = True
        self._added = {id: token.content for id, token in self._literal.get_added_tokens_decoder().items()}
        self.markers = Markers(*(self.encode_with_markers(name)[0] for name in MARKER_NAMES))
        self.vocabulary = rows = checkpoint.config.transformer.vocabulary  # the logits' width
        if (largest := stored.largest_id) >= rows:
            last = quote(self.decode([largest]))
            raise SetupError(
                f"{stored.origin} has ids up to {largest}, {last}, but the model embeds only {rows}"
            )

    def encode(self, text: str) -> tuple[int, ...]:
        """Tokenise a user's text, in which a typed marker is ordinary text."""
        return _encode(self._literal, text)

    def encode_with_markers(self, text: str) -> tuple[int, ...]:
        """Tokenise the model's own text, in which a marker becomes its special token."""
        return _encode(self._with_markers, text)

    def spell(self, token: int) -> bytes:
        """Return a token's bytes, which may be only part of a character. An unknown id has none."""
        if token in self._added:
            return str(self._added[token]).encode()
        return bytes(_BYTE_OF[letter] for letter in self._literal.id_to_token(token) or "")

    def special_ids(self) -> set[int]:
        """Return the tokens that stand for no text, such as the markers. A fine-tune's own are text."""
        return {id for id, token in self._literal.get_added_tokens_decoder().items() if token.special}

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.spell, tokens)).decode(errors="replace")


def _encode(tokenizer: tokenizers.Tokenizer, text: str) -> tuple[int, ...]:
    # The batch form releases the GIL and tracks no offsets.
    return tuple(tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)


def _load(stored: StoredTokenizer) -> tokenizers.Tokenizer:
    path = stored.origin
    try:
        tokenizer = tokenizers.Tokenizer.from_str(stored.text)
    except Exception as error:  # the library raises plain Exception
        raise SetupError(f"cannot read {path}: {error}") from None
    if not isinstance(tokenizer.decoder, tokenizers.decoders.ByteLevel):
        raise SetupError(f"{path} is not a byte-level tokenizer")
    if missing := [name for name in MARKER_NAMES if tokenizer.token_to_id(name) is None]:
        raise SetupError(f"{path} lacks the markers {', '.join(missing)}")
    tokenizer.add_special_tokens(list(MARKER_NAMES))  # some checkpoints list them as plain tokens
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer
