"""Reads OpenAI's chat turns into parts. BAGEL knows no roles, so a conversation is its parts in order."""

import re
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import chain
from operator import or_
from typing import Annotated, Any, Literal, NamedTuple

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


class Turn(NamedTuple):
    role: str
    field: str
    parts: Iterable[Part]  # in the order given; they are read once, and only as far as the limits allow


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


# Other models' thoughts come back as parts of these types, which are not read.
THOUGHT_TYPES = ("reasoning", "reasoning_content", "thinking", "redacted_thinking")
_Thought = reduce(or_, (msgspec.defstruct("_Thought", [], tag=kind) for kind in THOUGHT_TYPES))


class _Function(Struct):
    name: str
    arguments: str | None = None
    input: str | None = None  # what a custom tool has instead


class _ToolCall(Struct):
    function: _Function | None = None
    custom: _Function | None = None


class _Message(Struct, gc=False):  # without the garbage collector, a million of them are refused quickly
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[_Text | _Image | _Refusal | _Thought] | UnsetType | None = UNSET  # type: ignore[valid-type]
    tool_calls: list[_ToolCall] | None = None
    function_call: _Function | None = None
    images: Any = None
    audio: Any = None


def parse_turns(messages: str | list[Any]) -> Iterator[Turn]:
    """Take JSON text, or the list that has already been decoded from a request's body."""
    try:
        if isinstance(messages, str):
            parsed = msgspec.json.decode(messages.removeprefix("\ufeff").strip() or "[]", type=list[_Message])
        else:
            parsed = msgspec.convert(messages, list[_Message])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument(
            "messages must be a JSON list of turns, each with a role (system, developer, user, assistant or "
            f"tool) and text or image_url content: {quote(str(error), 200)}"
        ) from None
    for index, message in enumerate(parsed):
        field = f"messages[{index}]"
        yield Turn(message.role, field, _read_message(message, field))


def parts_of(turns: Iterable[Turn], history: bool = True) -> Iterator[Part]:
    """Yield the parts in the order in which the model reads them. A caller can stop at its limit."""
    for turn in turns:
        # An answer keeps its order, as BAGEL writes its thought before it draws.
        for part in turn.parts if turn.role == "assistant" else _in_reading_order(list(turn.parts)):
            yield ImagePart(part.field, part.data, history) if isinstance(part, ImagePart) else part


def call_as_text(field: str, name: str, arguments: str) -> TextPart:
    return TextPart(field, f"{name}({arguments})")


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


def _read_message(message: _Message, field: str) -> Iterator[Part]:
    if message.audio or (message.images and message.role != "assistant"):
        raise InvalidArgument(f"{field} has images or audio: give pictures as image_url parts")
    if message.role == "assistant":
        parts = chain(_read_answer(message, field), _read_calls(message, field))
    elif message.tool_calls or message.function_call:
        raise InvalidArgument(f"{field} has tool_calls or a function_call: only an assistant's turn may")
    elif message.content is UNSET:
        raise InvalidArgument(f"{field} has no content: only an assistant's turn may leave it out")
    else:
        parts = chain(_read_content(message, field))
    yield next(parts, TextPart(field, ""))
    yield from parts


def _read_content(message: _Message, field: str) -> Iterator[Part]:
    if isinstance(message.content, str) and message.content:
        yield TextPart(field, message.content)
    for place, given in enumerate(message.content if isinstance(message.content, list) else ()):
        if isinstance(given, _Image):
            yield ImagePart(f"{field}.content[{place}]", given.data)
        elif isinstance(given, _Text | _Refusal):
            yield TextPart(f"{field}.content[{place}]", given.text)


def _read_answer(message: _Message, field: str) -> Iterator[Part]:
    """A picture comes back as Markdown, in `images`, or as both, which is still one picture."""
    try:
        attached = msgspec.convert(message.images or [], list[_Image])
    except msgspec.ValidationError as error:
        raise InvalidArgument(f"{field}.images must list image_url parts: {quote(str(error), 200)}") from None
    shown: set[bytes] = set()
    for whole in _read_content(message, field):
        for part in split_markdown(whole):
            if attached and isinstance(part, ImagePart):
                shown.add(part.data)
            yield part
    for place, picture in enumerate(attached):
        if picture.data not in shown:
            yield ImagePart(f"{field}.images[{place}]", picture.data)


def _read_calls(message: _Message, field: str) -> Iterator[Part]:
    older = [message.function_call] if message.function_call else []
    for called in chain((call.function or call.custom for call in message.tool_calls or ()), older):
        if called is None:
            raise InvalidArgument(f"{field}.tool_calls must each have a function, with its name")
        yield call_as_text(field, called.name, called.arguments or called.input or "")


def split_markdown(whole: Part) -> Iterator[Part]:
    """Tell the Markdown pictures in an answer's text from its words."""
    if not isinstance(whole, TextPart):
        yield whole
        return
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
