"""Tells a thought from the answer after it, in text that arrives in pieces."""

from enum import Enum, auto

from triton_omni.api.request import Request
from triton_omni.bagel.files.tokenizer import THOUGHT_CLOSING, THOUGHT_OPENING


class _Place(Enum):
    START = auto()
    THOUGHT = auto()
    AFTER_THOUGHT = auto()
    ANSWER = auto()


class ThoughtSplitter:
    """The tags, and the white space next to them, belong to neither part."""

    def __init__(self, request: Request) -> None:
        self._place = _Place.START if request.think else _Place.ANSWER
        self._draws = request.modality == "image"
        self._held = ""  # could still turn out to be a tag, or the space beside one
        self._has_thought = False

    def add(self, piece: str, final: bool = False) -> dict[str, str]:
        """Return what is now certain, under the keys of a chat message."""
        text, thought, self._held = self._held + piece, "", ""
        if self._place is _Place.START:
            start = text.lstrip()
            if start.startswith(THOUGHT_OPENING):
                text, self._place = start.removeprefix(THOUGHT_OPENING), _Place.THOUGHT
            elif THOUGHT_OPENING.startswith(start) and not final:
                text, self._held = "", text
            else:
                self._place = _Place.ANSWER

        if self._place is _Place.THOUGHT:
            inside, closed, text = (text if self._has_thought else text.lstrip()).partition(THOUGHT_CLOSING)
            thought = (inside if closed or final else _without_partial_closing(inside)).rstrip()
            self._has_thought |= bool(thought)
            if closed:
                self._place = _Place.ANSWER if self._draws else _Place.AFTER_THOUGHT
            else:
                self._held = inside[len(thought) :]

        if self._place is _Place.AFTER_THOUGHT and (text := text.lstrip()):
            self._place = _Place.ANSWER
        if self._draws:  # the picture is the answer, so every word is thought
            thought, text = thought + text, ""
        return {key: part for key, part in (("reasoning_content", thought), ("content", text)) if part}


def _without_partial_closing(text: str) -> str:
    start = text.rfind("<")
    return text[:start] if start >= 0 and THOUGHT_CLOSING.startswith(text[start:]) else text
