"""The `messages` input: earlier turns, as OpenAI chat JSON. BAGEL knows no roles, only their order."""

import re
from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from triton_omni.api.errors import InvalidArgument, quote

# No repetition crosses a `[`, so a search takes linear time. An example, as `base64,...`, stays text.
_MARKDOWN_PICTURE = re.compile(r"!\[[^][]*\]\((data:image/\w+;base64,[\w\s+/=%-]{32,})\)", re.ASCII)


class TextPart(Struct, tag="text"):
    text: str


class _Url(Struct):
    url: str


class ImagePart(Struct, tag="image_url"):
    image_url: _Url | str

    @property
    def data(self) -> bytes:
        return (self.image_url if isinstance(self.image_url, str) else self.image_url.url).encode()


class _RefusalPart(Struct, tag="refusal"):
    refusal: str


class _Turn(Struct, gc=False):  # a million of them must not take seconds to refuse
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart | ImagePart | _RefusalPart] | UnsetType | None = UNSET
    tool_calls: Any = None
    function_call: Any = None
    images: Any = None
    audio: Any = None


_Parts = Iterator[tuple[str, TextPart | ImagePart]]


def read_history(messages: str, first_turn: int = 0) -> _Parts:
    """Each text and image in order, with the name that an error calls it by."""
    try:
        turns = msgspec.json.decode(messages.removeprefix("\ufeff").strip() or "[]", type=list[_Turn])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument(
            "messages must be a JSON list of turns, each with a role (system, developer, user or assistant) "
            f"and text or image_url content: {quote(str(error), 200)}"
        ) from None
    for index, turn in enumerate(turns[first_turn:], first_turn):
        field = f"messages[{index}]"
        if turn.tool_calls or turn.function_call:
            raise InvalidArgument(f"{field} has tool_calls or a function_call: tools are not supported")
        if turn.audio or (turn.images and turn.role != "assistant"):
            raise InvalidArgument(f"{field} has images or audio: give pictures as image_url parts")
        if turn.role == "assistant":
            yield from _read_answer(turn, field)
        elif turn.content is UNSET:
            raise InvalidArgument(f"{field} has no content: only an assistant's turn may leave it out")
        else:
            yield from _read_content(turn, field)


def _read_content(turn: _Turn, field: str) -> _Parts:
    if isinstance(turn.content, str) or not turn.content:
        yield field, TextPart(turn.content if isinstance(turn.content, str) else "")
        return
    for place, part in enumerate(turn.content):
        yield f"{field}.content[{place}]", TextPart(part.refusal) if isinstance(part, _RefusalPart) else part


def _read_answer(turn: _Turn, field: str) -> _Parts:
    """A picture comes back as Markdown, in `images`, or as both, which is still one picture."""
    try:
        attached = msgspec.convert(turn.images or [], list[ImagePart])
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{field}.images must list image_url parts: {quote(str(error), 200)}") from None
    shown: set[bytes] = set()
    if turn.content or not attached:
        for name, whole in _read_content(turn, field):
            for part in _split_markdown(whole.text) if isinstance(whole, TextPart) else [whole]:
                if attached and isinstance(part, ImagePart):
                    shown.add(part.data)
                yield name, part
    for place, picture in enumerate(attached):
        if picture.data not in shown:
            yield f"{field}.images[{place}]", picture


def _split_markdown(text: str) -> Iterator[TextPart | ImagePart]:
    end = 0
    for match in _MARKDOWN_PICTURE.finditer(text):
        if words := text[end : match.start()].strip():
            yield TextPart(words)
        yield ImagePart(match[1])
        end = match.end()
    if not end:
        yield TextPart(text)
    elif words := text[end:].strip():
        yield TextPart(words)
