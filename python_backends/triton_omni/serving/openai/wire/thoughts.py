"""Puts a thought and its answer under the keys of a chat message."""

from triton_omni.api.request import Request
from triton_omni.coordinator.thoughts import Place, ThoughtParser


class ThoughtSplitter:
    def __init__(self, request: Request) -> None:
        self._parser = ThoughtParser(request.think, request.answer_prefix)
        self._draws, self._has_thought = request.modality == "image", False

    def add(self, piece: str, final: bool = False) -> dict[str, str]:
        """Return what is now certain."""
        had_answer = self._parser.place is Place.ANSWER
        _, thought, answer = self._parser.split(piece, final)
        self._has_thought |= bool(thought)
        if self._draws and answer:  # the picture is the answer, so every word is thought
            thought, answer = thought + (" " if self._has_thought and not had_answer else "") + answer, ""
        return {key: part for key, part in (("reasoning_content", thought), ("content", answer)) if part}
