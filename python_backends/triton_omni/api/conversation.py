"""Reads OpenAI's chat turns into parts. BAGEL knows no roles, so a conversation is its parts in order."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType

from triton_omni.api.errors import InvalidArgument, quote

# No repetition crosses a `[`, so a search takes linear time. An example, as `base64,...`, stays text.
_MARKDOWN_PICTURE = re.compile(r"!\[[^][]*\]\((data:image/\w+;base64,[\w\s+/=%-]{32,})\)", re.ASCII)

# Where the caller put a part, as in `messages[0].content[1]`. Errors and the log repeat it unquoted.
_Field = Annotated[str, Meta(pattern=r"\A[a-z_.0-9\[\]]{1,80}\Z")]


class TextPart(Struct, frozen=True, tag=True):
    field: _Field
    text: str


class ImagePart(Struct, frozen=True, tag=True):
    field: _Field
    data: bytes  # as it was sent: a file, base64 or a URL
    history: bool = False  # it is from a turn before the last


class DroppedImage(Struct, frozen=True, tag=True):
    """A picture of the history that the model does not read, so that the rest fits."""

    field: _Field


class MaskPart(Struct, frozen=True, tag=True):
    """Marks where the picture that is being edited may change."""

    field: _Field
    data: bytes


Part = TextPart | ImagePart | DroppedImage | MaskPart


class _Text(Struct, tag="text"):
    text: str


class _Refusal(Struct, tag="refusal"):
    text: str = msgspec.field(name="refusal")


class _Url(Struct):
    url: str


class _Image(Struct, tag="image_url"):
    image_url: _Url | str

    @property
    def data(self) -> bytes:
        return (self.image_url if isinstance(self.image_url, str) else self.image_url.url).encode()


class Turn(Struct, gc=False):  # without the garbage collector, a million of them are refused quickly
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[_Text | _Image | _Refusal] | UnsetType | None = UNSET
    tool_calls: Any = None
    function_call: Any = None
    images: Any = None
    audio: Any = None


def parse_turns(messages: str | list[Any]) -> list[Turn]:
    """Take JSON text, or the list that has already been decoded from a request's body."""
    try:
        if isinstance(messages, str):
            return msgspec.json.decode(messages.removeprefix("\ufeff").strip() or "[]", type=list[Turn])
        return msgspec.convert(messages, list[Turn])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument(
            "messages must be a JSON list of turns, each with a role (system, developer, user or assistant) "
            f"and text or image_url content: {quote(str(error), 200)}"
        ) from None


def parts_of(turns: Sequence[Turn], first_index: int = 0, history: bool = True) -> Iterator[Part]:
    """Yield the parts in the order in which the model reads them. A caller can stop at its limit."""
    for part in _read_turns(turns, first_index):
        yield ImagePart(part.field, part.data, history) if isinstance(part, ImagePart) else part


def _read_turns(turns: Sequence[Turn], first_index: int) -> Iterator[Part]:
    for index, turn in enumerate(turns, first_index):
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
            yield from _in_reading_order(list(_read_content(turn, field)))


def split_off_prompt(last_turn: Iterable[Part]) -> tuple[list[Part], str]:
    """The prompt is the text that ends the last turn. Several texts in a row are joined by newlines."""
    parts, texts = list(last_turn), []
    while parts and isinstance(last := parts[-1], TextPart):
        texts.append(last.text)
        parts.pop()
    return parts, "\n".join(reversed(texts))


def _in_reading_order(parts: list[Part]) -> list[Part]:
    """BAGEL was trained on pictures followed by one text. Among several texts, the order has a meaning."""
    texts = sum(isinstance(part, TextPart) and bool(part.text.strip()) for part in parts)
    return parts if texts > 1 else sorted(parts, key=lambda part: isinstance(part, TextPart))


def _read_content(turn: Turn, field: str) -> Iterator[Part]:
    if isinstance(turn.content, str) or not turn.content:
        yield TextPart(field, turn.content if isinstance(turn.content, str) else "")
        return
    for place, given in enumerate(turn.content):
        name = f"{field}.content[{place}]"
        yield ImagePart(name, given.data) if isinstance(given, _Image) else TextPart(name, given.text)


def _read_answer(turn: Turn, field: str) -> Iterator[Part]:
    """An answer keeps its order, as BAGEL writes its thought before it draws.

    A picture comes back as Markdown, in `images`, or as both, which is still one picture.
    """
    try:
        attached = msgspec.convert(turn.images or [], list[_Image])
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{field}.images must list image_url parts: {quote(str(error), 200)}") from None
    shown: set[bytes] = set()
    if turn.content or not attached:
        for whole in _read_content(turn, field):
            for part in _split_markdown(whole) if isinstance(whole, TextPart) else [whole]:
                if attached and isinstance(part, ImagePart):
                    shown.add(part.data)
                yield part
    for place, picture in enumerate(attached):
        if picture.data not in shown:
            yield ImagePart(f"{field}.images[{place}]", picture.data)


def _split_markdown(whole: TextPart) -> Iterator[Part]:
    end = 0
    for match in _MARKDOWN_PICTURE.finditer(whole.text):
        if words := whole.text[end : match.start()].strip():
            yield TextPart(whole.field, words)
        yield ImagePart(whole.field, match[1].encode())
        end = match.end()
    if not end:
        yield whole
    elif words := whole.text[end:].strip():
        yield TextPart(whole.field, words)
