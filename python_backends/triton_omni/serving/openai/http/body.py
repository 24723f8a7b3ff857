"""Reads a request's fields from JSON or from a multipart form."""

import asyncio
import codecs
import io
from contextlib import suppress
from typing import Any

import msgspec
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from triton_omni.api.errors import quote
from triton_omni.api.tensors import PAIRS
from triton_omni.serving.openai.wire.errors import ApiError, invalid
from triton_omni.serving.openai.wire.fields import HARMLESS
from triton_omni.settings import Settings

_SPARE_BYTES = 1 << 16  # for keys, numbers and the form's boundaries
_TEXT_COPIES = 16  # A request has a few text inputs, and JSON may escape one byte as six.
_FORM_FIELDS = 256
_JSON_IN_A_FORM = (*PAIRS, "extra_params", "extra_body", "chat_template_kwargs", "lora")
_PICTURES = ("image", "images", "url", "mask")


class _FormParser(MultiPartParser):
    def on_part_end(self) -> None:
        """Keep the bytes of a picture without a file name, which Starlette would decode as text."""
        part = self._current_part
        if part.field_name.removesuffix("[]") in _PICTURES and not part.data.isascii():
            self.items.append((part.field_name, UploadFile(io.BytesIO(part.data))))
        else:
            super().on_part_end()


async def read_fields(request: Request, settings: Settings) -> dict[str, Any]:
    """Return the fields, leaving out those that are null. A file's value is its bytes."""
    if request.headers.get("content-type", "").startswith("multipart/form-data"):
        return await _read_form(request, settings)
    body = bytearray()  # `request.body()` would hold the body twice, in pieces and joined.
    async for chunk in request.stream():
        body += chunk
    return await asyncio.to_thread(_parse_json, body, settings)


def largest_body(settings: Settings) -> int:
    in_base64 = settings.max_images * settings.max_image_bytes * 4 // 3
    return in_base64 + _TEXT_COPIES * settings.max_text_bytes + _SPARE_BYTES


def _parse_json(body: bytearray, settings: Settings) -> dict[str, Any]:
    try:
        fields = _decode(body, settings)
    except (ValueError, RecursionError) as error:
        raise invalid(None, f"the body is not valid JSON: {quote(str(error), 200)}") from None
    if not isinstance(fields, dict):
        raise invalid(None, "the body must be a JSON object")
    return {name: value for name, value in fields.items() if value is not None}


def _decode(data: bytes | bytearray, settings: Settings) -> Any:
    # The size cap leaves room for base64. A body that fills it with `[],` would parse into gigabytes.
    if sum(map(data.count, (b",", b"[", b"{"))) > 4 * settings.max_text_bytes + _SPARE_BYTES:
        raise ApiError(413, "request_too_large", "the body has more JSON values than max_text_bytes allows")
    start = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
    return msgspec.json.decode(memoryview(data)[start:])


async def _read_form(request: Request, settings: Settings) -> dict[str, Any]:
    values: dict[str, list[str | bytes]] = {}
    # This is generous, so that too many images get the error that names max_images.
    most = _FORM_FIELDS + settings.max_images
    parser = _FormParser(
        request.headers,
        request.stream(),
        max_files=most,
        max_fields=most,
        max_part_size=largest_body(settings),
    )
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise HTTPException(400, error.message) from None
    try:
        for key, value in form.multi_items():
            name = key.removesuffix("[]")  # The SDKs write a list's name this way.
            if (outer := name.partition("[")[0]) in HARMLESS:
                values[outer] = ["unread"]  # so that the answer lists it as ignored
                continue
            if outer != name:
                raise invalid(outer, f"{quote(outer)} is nested: in a form, send it as one JSON string")
            values.setdefault(name, []).append(await value.read() if isinstance(value, UploadFile) else value)
    finally:
        await form.close()

    fields: dict[str, Any] = {name: items[0] if len(items) == 1 else items for name, items in values.items()}
    for name in _JSON_IN_A_FORM:
        if isinstance(text := fields.get(name), str) and text.lstrip().startswith(("{", "[")):
            # Invalid JSON stays text, and validation then names the field.
            with suppress(ValueError, RecursionError):
                fields[name] = _decode(text.encode(), settings)
    return fields
