"""Tells a thought from the answer after it, in text that arrives in pieces."""

from enum import Enum, auto
from typing import NamedTuple

from triton_omni.bagel.files.tokenizer import THOUGHT_CLOSING, THOUGHT_OPENING


class Place(Enum):
    START = auto()
    THOUGHT = auto()
    AFTER_THOUGHT = auto()
    ANSWER = auto()


class Split(NamedTuple):
    """`tagged` and `answer` add up to the text. `thought` is `tagged` without its tags and their spaces."""

    tagged: str
    thought: str
    answer: str


class ThoughtParser:
    def __init__(self, thinks: bool, prefix: str = "") -> None:
        """The text goes on from `prefix`."""
        self.place = Place.START if thinks else Place.ANSWER
        self._held = ""  # could still turn out to be a tag, or the space beside one
        self._has_thought = False
        if prefix.strip():
            self.split(prefix, final=True)

    def split(self, piece: str, final: bool = False) -> Split:
        """Return what is now certain."""
        whole = text = self._held + piece
        thought = self._held = ""
        if self.place is Place.START:
            start = text.lstrip()
            if start.startswith(THOUGHT_OPENING):
                text, self.place = start.removeprefix(THOUGHT_OPENING), Place.THOUGHT
            elif THOUGHT_OPENING.startswith(start) and not final:
                text, self._held = "", text
            else:
                self.place = Place.ANSWER

        if self.place is Place.THOUGHT:
            inside, closed, text = (text if self._has_thought else text.lstrip()).partition(THOUGHT_CLOSING)
            thought = (inside if closed or final else _without_partial_closing(inside)).rstrip()
            self._has_thought |= bool(thought)
            if closed:
                self.place = Place.AFTER_THOUGHT
            elif not final:
                self._held = inside[len(thought) :]

        if self.place is Place.AFTER_THOUGHT and (text := text.lstrip()):
            self.place = Place.ANSWER
        return Split(whole[: len(whole) - len(text) - len(self._held)], thought, text)


def _without_partial_closing(text: str) -> str:
    start = text.rfind("<")
    return text[:start] if start >= 0 and THOUGHT_CLOSING.startswith(text[start:]) else text
