"""A response's output items. Each yields the events that open it, add to it and close it."""

import base64
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

from triton_omni.api.result import Result, Update

Event = dict[str, Any]

# For each type of text: the item's key that holds it, and the names of its part's events and of its own.
_NAMES = {
    "output_text": ("content", "content_part", "output_text"),
    "reasoning_text": ("content", "content_part", "reasoning_text"),
    "summary_text": ("summary", "reasoning_summary_part", "reasoning_summary_text"),
}


class Item:
    def __init__(self, index: int, prefix: str, **body: Any) -> None:
        self._index = index
        self.body = {"id": f"{prefix}_{secrets.token_hex(12)}", "status": "in_progress", **body}

    def open(self) -> Iterator[Event]:
        yield {"type": "response.output_item.added", "output_index": self._index, "item": dict(self.body)}

    def settle(self, status: str) -> None:
        self.body["status"] = status

    def close(self, status: str = "completed") -> Iterator[Event]:
        self.settle(status)
        yield {"type": "response.output_item.done", "output_index": self._index, "item": self.body}

    def _event(self, kind: str, **details: Any) -> Event:
        return {
            "type": f"response.{kind}",
            "item_id": self.body["id"],
            "output_index": self._index,
            **details,
        }


class Words(Item):
    """An item with one text, whose type is `kind`."""

    def __init__(self, index: int, kind: str) -> None:
        self._kind, self._pieces, self._logprobs = kind, list[str](), list[Any]()
        self._holder, self._part_event, self._text_event = _NAMES[kind]
        if kind == "output_text":
            super().__init__(index, "msg", type="message", role="assistant", content=[])
        else:
            super().__init__(index, "rs", type="reasoning", summary=[], content=[])

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def open(self) -> Iterator[Event]:
        yield from super().open()
        yield self._event(f"{self._part_event}.added", part=self._part())

    def add(self, piece: str, logprobs: Sequence[Any] = ()) -> Event:
        self._pieces.append(piece)
        self._logprobs += logprobs
        return self._event(f"{self._text_event}.delta", delta=piece, **self._beside_text(logprobs))

    def settle(self, status: str) -> None:
        self.body |= {"status": status, self._holder: [self._part()]}

    def close(self, status: str = "completed") -> Iterator[Event]:
        yield self._event(f"{self._text_event}.done", text=self.text, **self._beside_text(self._logprobs))
        yield self._event(f"{self._part_event}.done", part=self._part())
        yield from super().close(status)

    def _event(self, kind: str, **details: Any) -> Event:
        return super()._event(kind, **{f"{self._holder}_index": 0}, **details)

    def _part(self) -> dict[str, Any]:
        part = {"type": self._kind, "text": self.text, **self._beside_text(self._logprobs)}
        return part | ({"annotations": []} if self._kind == "output_text" else {})

    def _beside_text(self, logprobs: Sequence[Any]) -> dict[str, Any]:
        return {"logprobs": list(logprobs)} if self._kind == "output_text" else {}


class Picture(Item):
    def __init__(self, index: int, output_format: str) -> None:
        super().__init__(index, "ig", type="image_generation_call", result=None)
        self._traits = {"output_format": output_format, "background": "opaque"}

    def open(self) -> Iterator[Event]:
        yield from super().open()
        yield self._event("image_generation_call.in_progress")
        yield self._event("image_generation_call.generating")

    def preview(self, update: Update) -> Event:
        file, traits = self._describe(update)
        details = {"partial_image_b64": file, "partial_image_index": update.index, **traits}
        return self._event("image_generation_call.partial_image", **details)

    def finish(self, drawn: Update | Result) -> Iterator[Event]:
        file, traits = self._describe(drawn)
        self.body |= {"result": file, **traits}
        yield self._event("image_generation_call.completed")
        yield from self.close()

    def _describe(self, drawn: Update | Result) -> tuple[str, dict[str, str]]:
        image = drawn.image
        assert image is not None
        size = f"{image.width}x{image.height}"
        return base64.b64encode(drawn.image_bytes).decode(), {**self._traits, "size": size}
