"""Decoded tokens to text that can be streamed: whole characters, and nothing past a stop string."""

import codecs
from collections.abc import Sequence

from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.coordinator.thoughts import ThoughtParser


class Detokenizer:
    def __init__(
        self, tokenizer: Tokenizer, stop: Sequence[str], thinks: bool = False, prefix: str = ""
    ) -> None:
        """With `thinks`, stop strings apply to the answer, and not to a thought in tags before it."""
        self.ids: list[int] = []
        self.stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._thoughts = ThoughtParser(thinks and bool(stop), prefix)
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
        tagged, _, answer = self._thoughts.split(new, final)
        self._released.append(tagged + self._until_stop(self._held + answer, final))
        return self._released[-1]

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
