"""The quick checks that need no model: fields and limits. No file is parsed here."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from triton_omni.api import images
from triton_omni.api.errors import InvalidArgument
from triton_omni.api.history import TextPart, read_history
from triton_omni.api.request import Request, parse_request
from triton_omni.jobs.messages import RequestPayload
from triton_omni.settings import Settings


@dataclass(frozen=True)
class ImageFile:
    field: str
    data: bytes  # as it was sent


@dataclass(frozen=True)
class CheckedRequest:
    request: Request
    context: tuple[str | ImageFile, ...]  # all that comes before the prompt: earlier turns, then `images`


def make_payload(
    inputs: Mapping[str, object], sources: Sequence[bytes], settings: Settings
) -> RequestPayload:
    arrived, request = time.monotonic(), check(inputs, sources, settings).request
    return RequestPayload(request.model_dump(exclude_unset=True), tuple(sources), arrived)


def check(inputs: Mapping[str, object], sources: Sequence[bytes], settings: Settings) -> CheckedRequest:
    request = parse_request(inputs)
    for name, value in request:
        if isinstance(value, str) and name != "messages":
            check_limit(name, len(value.encode()), "bytes long", settings, "max_text_bytes")
    if request.modality == "image" or "num_inference_steps" in request.model_fields_set:
        check_limit("num_inference_steps", request.num_inference_steps, "steps", settings, "max_steps")

    parts = _earlier_parts(request.messages, settings)
    counted = "images with those in messages" if parts else "images"
    count = len(sources) + sum(isinstance(part, bytes) for _, part in parts)
    check_limit(counted, count, "files", settings, "max_images")
    parts += [(f"images[{index}]", data) for index, data in enumerate(sources)]
    context = (
        part if isinstance(part, str) else _check_image(part, field, settings) for field, part in parts
    )
    return CheckedRequest(request, tuple(context))


def _earlier_parts(messages: str, settings: Settings) -> list[tuple[str, str | bytes]]:
    parts: list[tuple[str, str | bytes]] = []
    text_bytes = 0
    # Base64 has no braces, so these are turns, parts or text. A million would take seconds to parse.
    check_limit("messages", messages.count("{"), "turns, parts and braces", settings, "max_text_bytes")
    for field, part in read_history(messages):
        parts.append((field, part.text if isinstance(part, TextPart) else part.data))
        # Each part counts as a few bytes more, which bounds a history of empty turns too.
        text_bytes += 16 + (len(part.text.encode()) if isinstance(part, TextPart) else 0)
        check_limit("messages", text_bytes, "bytes of text or more", settings, "max_text_bytes")
    return parts


def _check_image(data: bytes, field: str, settings: Settings) -> ImageFile:
    # No encoding is longer than that, and counting through a gigabyte of spaces would take seconds.
    check_limit(field, len(data) // 5, "bytes long or more", settings, "max_image_bytes")
    if len(data) > settings.max_image_bytes:
        check_limit(field, images.least_file_bytes(data), "bytes long", settings, "max_image_bytes")
    return ImageFile(field, data)


def check_limit(field: str, value: int, unit: str, settings: Settings, setting: str) -> None:
    if value > (limit := int(getattr(settings, setting))):
        raise InvalidArgument(f"{field} is {value} {unit}: the limit, {setting}, is {limit}")
