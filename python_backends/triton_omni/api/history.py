"""The `messages` input: earlier turns, as OpenAI chat JSON. BAGEL knows no roles, only their order."""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec
from msgspec import Struct

from triton_omni.errors import InvalidArgument, quote


class TextPart(Struct, tag="text"):
    text: str


class _Url(Struct):
    url: str


class ImagePart(Struct, tag="image_url"):
    image_url: _Url | str

    @property
    def data(self) -> bytes:
        return (self.image_url if isinstance(self.image_url, str) else self.image_url.url).encode()


class _Turn(Struct, gc=False):  # a million of them must not take seconds to refuse
    role: Literal["system", "developer", "user", "assistant"]
    content: str | list[TextPart | ImagePart] | None
    tool_calls: Any = None
    function_call: Any = None
    images: Any = None
    audio: Any = None


def read_history(messages: str) -> Iterator[tuple[str, TextPart | ImagePart]]:
    """Each text and image in order, with the name that an error calls it by."""
    try:
        turns = msgspec.json.decode(messages.removeprefix("\ufeff").strip() or "[]", type=list[_Turn])
    except (msgspec.DecodeError, RecursionError) as error:
        raise InvalidArgument(
            "messages must be a JSON list of turns, each with a role (system, developer, user or assistant) "
            f"and text or image_url content: {quote(str(error), 200)}"
        ) from None
    for index, turn in enumerate(turns):
        if turn.tool_calls or turn.function_call:
            raise InvalidArgument(
                f"messages[{index}] has tool_calls or a function_call: tools are not supported"
            )
        if turn.images or turn.audio:
            raise InvalidArgument(f"messages[{index}] has images or audio: give pictures as image_url parts")
        if isinstance(turn.content, str) or not turn.content:
            yield f"messages[{index}]", TextPart(str(turn.content or ""))
        else:
            yield from (
                (f"messages[{index}].content[{place}]", part) for place, part in enumerate(turn.content)
            )
