"""The quick checks of a request, which need no model: its fields and its limits. No image is parsed here."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from triton_omni.api import images
from triton_omni.api.conversation import ImagePart, MaskPart, Part, TextPart, parse_turns, parts_of
from triton_omni.api.errors import InvalidArgument
from triton_omni.api.request import Request, parse_request
from triton_omni.jobs.history import drop_oldest
from triton_omni.jobs.messages import RequestPayload
from triton_omni.settings import Settings

_PART_BYTES = 16  # each part of a history counts as so much more text, which bounds empty turns too


@dataclass(frozen=True)
class CheckedRequest:
    request: Request
    parts: tuple[Part, ...]  # all that comes before the prompt, and any mask


def make_payload(
    inputs: Mapping[str, object],
    sources: Sequence[bytes],
    settings: Settings,
    earlier: Iterable[Part] = (),
    mask: bytes | None = None,
) -> RequestPayload:
    """Turn the inputs `messages`, `images` and `mask` into parts, so that nobody parses them again."""
    arrived = time.monotonic()
    files = (ImagePart(f"images[{index}]", data) for index, data in enumerate(sources))
    checked = check(inputs, chain(earlier, files, [] if mask is None else [MaskPart("mask", mask)]), settings)
    others = checked.request.model_dump(exclude_unset=True, exclude={"messages"})
    return RequestPayload(others, checked.parts, arrived)


def check(inputs: Mapping[str, object], parts: Iterable[Part], settings: Settings) -> CheckedRequest:
    """`parts` follow those of the input `messages`. They are read only as far as the limits allow."""
    request = parse_request(inputs)
    for name, value in request:
        if isinstance(value, str) and name != "messages":
            check_limit(name, len(value.encode()), "bytes long", settings, "max_text_bytes")
    if request.draws or "num_inference_steps" in request.model_fields_set:
        check_limit("num_inference_steps", request.num_inference_steps, "steps", settings, "max_steps")

    if request.messages:
        # Base64 has no braces, so these are turns, parts or text. A million would take seconds to parse.
        braces = request.messages.count("{")
        check_limit("messages", braces, "turns, parts and braces", settings, "max_text_bytes")
        parts = chain(parts_of(parse_turns(request.messages)), parts)
    parts = tuple(_within_text_limit(parts, settings))
    if request.draws:
        parts = drop_oldest(parts, sum(isinstance(part, ImagePart) for part in parts) - settings.max_images)
    files = [part for part in parts if isinstance(part, ImagePart)]
    counted = "images with those of earlier turns" if any(file.history for file in files) else "images"
    check_limit(counted, len(files), "files", settings, "max_images")
    for file in files:
        _check_size(file, settings)
    for mask in (part for part in parts if isinstance(part, MaskPart)):
        if request.modality != "image":
            raise InvalidArgument(f"{mask.field} needs modality image, not {request.modality}")
        if request.noisy_updates:
            raise InvalidArgument(
                f"noise_level must be 0 with {mask.field}, as what a mask keeps has no log-probability"
            )
        if not files:
            raise InvalidArgument(f"{mask.field} needs a picture to edit")
        _check_size(mask, settings)
    return CheckedRequest(request, parts)


def check_samples(count: int, request: Request, settings: Settings) -> None:
    """Samples are admitted together, so more than the server admits at once could never succeed."""
    check_limit("n", count, "samples", settings, "max_requests")
    if request.draws:
        check_limit("n", count, "pictures", settings, "max_image_requests")
    if (request.seed or 0) + count > 2**63:
        raise InvalidArgument(f"seed is {request.seed}: with n, the last seed must be below 2**63")


def _is_in_messages(part: Part) -> bool:
    return isinstance(part, TextPart) or not part.field.startswith(("image", "mask", "url"))


def _within_text_limit(parts: Iterable[Part], settings: Settings) -> Iterator[Part]:
    text_bytes = 0
    for part in parts:
        if _is_in_messages(part):
            text_bytes += _PART_BYTES + (len(part.text.encode()) if isinstance(part, TextPart) else 0)
            check_limit("messages", text_bytes, "bytes of text or more", settings, "max_text_bytes")
        yield part


def _check_size(file: ImagePart | MaskPart, settings: Settings) -> None:
    # No encoding makes a file five times as long, and counting a gigabyte of spaces would take seconds.
    check_limit(file.field, len(file.data) // 5, "bytes long or more", settings, "max_image_bytes")
    if len(file.data) > settings.max_image_bytes:
        check_limit(file.field, images.least_file_bytes(file.data), "bytes long", settings, "max_image_bytes")


def check_limit(field: str, value: int, unit: str, settings: Settings, setting: str) -> None:
    if value > (limit := int(getattr(settings, setting))):
        raise InvalidArgument(f"{field} is {value} {unit}: the limit, {setting}, is {limit}")
