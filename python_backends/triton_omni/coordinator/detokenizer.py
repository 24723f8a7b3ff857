"""Decoded tokens to text that can be streamed: whole characters, and nothing past a stop string."""

import codecs
from collections.abc import Sequence

from triton_omni.bagel.files.tokenizer import THOUGHT_CLOSING, THOUGHT_OPENING, Tokenizer


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], thinks: bool = False) -> None:
        """With `thinks`, stop strings apply to the answer, and not to a thought in tags before it."""
        self.ids: list[int] = []
        self.stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._before_answer, self._in_thought = thinks and bool(stop), False
        self._released: list[str] = []
        self._held = ""  # could still turn out to begin a stop string

    @property
    def text(self) -> str:
        return "".join(self._released)

    def add(self, token: int) -> str:
        """Take one more token, and return the text that is now certain."""
        if self.stopped:
            return ""
        self.ids.append(token)
        return self._release(self._decoder.decode(self._tokenizer.spell(token)), final=False)

    def finish(self) -> str:
        """Return what was held back."""
        return "" if self.stopped else self._release(self._decoder.decode(b"", final=True), final=True)

    def _release(self, new: str, final: bool) -> str:
        text, self._held = self._held + new, ""
        thought, text = self._split_off_thought(text, final)
        self._released.append(thought + (self._until_stop(text, final) if text else ""))
        return self._released[-1]

    def _split_off_thought(self, text: str, final: bool) -> tuple[str, str]:
        if not self._before_answer:
            return "", text
        self._in_thought |= text.lstrip().startswith(THOUGHT_OPENING)
        if self._in_thought and THOUGHT_CLOSING not in text:
            end = len(text) if final else max(0, len(text) - len(THOUGHT_CLOSING))  # the tag may have begun
        elif THOUGHT_OPENING.startswith(text.lstrip()) and not final:
            end = 0
        else:
            self._before_answer = False
            end = text.index(THOUGHT_CLOSING) + len(THOUGHT_CLOSING) if self._in_thought else 0
            return text[:end], text[end:]
        self._held = text[end:]
        return text[:end], ""

    def _until_stop(self, text: str, final: bool) -> str:
        if found := [text.index(stop) for stop in self._stop if stop in text]:
            self.stopped, end = True, min(found)
        elif final:
            end = len(text)
        else:
            opening = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stop))
            end = next(opening, len(text))
        self._held = text[end:]
        return text[:end]
