"""The quick checks that need no model: fields, limits and file headers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from triton_omni import images
from triton_omni.bagel.geometry import Size
from triton_omni.errors import InvalidArgument
from triton_omni.history import TextPart, read_history
from triton_omni.jobs import Order
from triton_omni.request import Request, parse_request
from triton_omni.settings import Settings


@dataclass(frozen=True)
class ImageFile:
    field: str
    data: bytes
    stored_size: Size  # before any EXIF rotation


@dataclass(frozen=True)
class Checked:
    request: Request
    context: tuple[str | ImageFile, ...]  # all that comes before the prompt: earlier turns, then `images`


def take_order(inputs: Mapping[str, object], sources: Sequence[bytes], settings: Settings) -> Order:
    checked = check(inputs, sources, settings)
    own = checked.context[len(checked.context) - len(sources) :]
    return Order(
        checked.request.model_dump(exclude_unset=True),
        tuple(file.data for file in own if isinstance(file, ImageFile)),
    )


def check(inputs: Mapping[str, object], sources: Sequence[bytes], settings: Settings) -> Checked:
    request = parse_request(inputs)
    for name, value in request:
        if isinstance(value, str) and name != "messages":
            _limit(name, len(value.encode()), "bytes long", settings, "max_text_bytes")
    if request.modality == "image" or "num_inference_steps" in request.model_fields_set:
        _limit("num_inference_steps", request.num_inference_steps, "steps", settings, "max_steps")

    parts = _earlier_parts(request.messages, settings)
    counted = "images with those in messages" if parts else "images"
    count = len(sources) + sum(isinstance(part, bytes) for _, part in parts)
    _limit(counted, count, "files", settings, "max_images")
    parts += [(f"images[{index}]", data) for index, data in enumerate(sources)]
    context = (
        part if isinstance(part, str) else _check_image(part, field, settings) for field, part in parts
    )
    return Checked(request, tuple(context))


def _earlier_parts(messages: str, settings: Settings) -> list[tuple[str, str | bytes]]:
    parts: list[tuple[str, str | bytes]] = []
    text_bytes = 0
    # Base64 has no braces, so these are turns, parts or text. A million would take seconds to parse.
    _limit("messages", messages.count("{"), "turns, parts and braces", settings, "max_text_bytes")
    for field, part in read_history(messages):
        parts.append((field, part.text if isinstance(part, TextPart) else part.data))
        # Each part counts as a few bytes more, which bounds a history of empty turns too.
        text_bytes += 16 + (len(part.text.encode()) if isinstance(part, TextPart) else 0)
        _limit("messages", text_bytes, "bytes of text or more", settings, "max_text_bytes")
    return parts


def _check_image(data: bytes, field: str, settings: Settings) -> ImageFile:
    if len(data) > settings.max_image_bytes:  # unwrapping that much would take most of a second
        _limit(field, images.least_file_bytes(data), "bytes long", settings, "max_image_bytes")
    file = images.unwrap(data, field)
    _limit(field, len(file), "bytes long", settings, "max_image_bytes")
    size = images.read_size(file, field)
    pixels = f"pixels ({size.width}x{size.height})"
    _limit(field, size.width * size.height, pixels, settings, "max_image_pixels")
    return ImageFile(field, file, size)


def _limit(field: str, value: int, unit: str, settings: Settings, setting: str) -> None:
    if value > (limit := int(getattr(settings, setting))):
        raise InvalidArgument(f"{field} is {value} {unit}: the limit, {setting}, is {limit}")
