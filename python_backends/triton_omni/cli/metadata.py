"""The inputs that made a picture, kept in its file. They are spliced in, so that no pixel changes."""

import json
import re
import struct
import zlib
from pathlib import Path
from typing import Any

import msgspec

from triton_omni.api.errors import SetupError
from triton_omni.api.fingerprint import same_weights
from triton_omni.api.request import CACHE_SCOPE, Request
from triton_omni.api.result import Result

WITHOUT_EFFECT = {*CACHE_SCOPE, "timeout_ms", "priority", "previews"}  # on what is drawn; a scope is secret

_KEY = b"triton-omni\0"
_JPEG_PIECE = 65_000  # a comment's length has 16 bits
# In each format, the bytes before the key; the length's byte order; and what it counts besides the JSON.
_PLACES = (
    (rb"(....)tEXt", ">I", len(_KEY)),
    (rb"\xff\xfe(..)", ">H", len(_KEY) + 2),
    (rb"OMNI(....)", "<I", len(_KEY)),
)


class Recipe(msgspec.Struct, omit_defaults=True):
    request: dict[str, Any]
    fingerprint: dict[str, Any]
    images: int  # these two are too large, and too private, to be kept
    messages: bool
    lora: dict[str, Any] | None = None  # `info`'s, as a name can stand for another adapter later

    def has_the_model_of(self, result: Result) -> bool:
        """Another adapter by another name is what the caller asked for."""
        then, now = self.lora or {}, result.info.get("lora", {})
        replaced = then.get("name") == now.get("name") and then.get("digest") != now.get("digest")
        stored, current = self.fingerprint, result.info["fingerprint"]
        alike = all(stored[key] == current.get(key) for key in stored.keys() - {"version", "weights"})
        return alike and same_weights(stored.get("weights", ""), current["weights"]) and not replaced


def embed(result: Result, request: Request, source_count: int) -> bytes:
    """The picture's file, with its recipe. Empty if there is no picture."""
    file, left_out = result.image_bytes, {*WITHOUT_EFFECT, "return_latent"}
    if not file:
        return file
    if request.kv_transfer_criteria is None:  # so that it goes on following `think`
        left_out.add("kv_transfer_criteria")
    inputs = {name: value for name, value in result.info["request"].items() if name not in left_out}
    info = result.info
    recipe = Recipe(inputs, info["fingerprint"], source_count, bool(request.messages), info.get("lora"))
    text = json.dumps(msgspec.to_builtins(recipe)).encode("ascii")
    if request.output_format == "png":
        return _into_png(file, text)
    if request.output_format == "jpeg":
        return _into_jpeg(file, text)
    return _into_webp(file, text, inputs["width"], inputs["height"])


def read(path: Path, has_images: bool, has_messages: bool) -> Recipe:
    """Raise unless the caller has what the recipe leaves out."""
    try:
        file = path.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    text, end = bytearray(), 0
    places = re.compile(b"|".join(before + re.escape(_KEY) for before, *_ in _PLACES), re.DOTALL)
    while found := places.search(file, end):
        group = found.lastindex or 0
        _, length, overhead = _PLACES[group - 1]
        end = found.end() + max(struct.unpack(length, found[group])[0] - overhead, 0)
        text += file[found.end() : end]
    if not text:
        raise SetupError(f"{path} carries no settings: only `batch` and `generate --metadata` write them")
    try:
        recipe = msgspec.json.decode(text, type=Recipe)
    except (ValueError, msgspec.DecodeError, RecursionError):
        raise SetupError(f"the settings in {path} are damaged") from None
    if recipe.images and not has_images:
        raise SetupError(f"{path} does not carry its source images ({recipe.images}); give them with --image")
    if recipe.messages and not has_messages:
        raise SetupError(f"{path} does not carry its earlier turns; give them with --messages")
    return recipe


def _into_png(file: bytes, text: bytes) -> bytes:
    chunk, at = b"tEXt" + _KEY + text, 33  # after the header
    return (
        file[:at]
        + struct.pack(">I", len(chunk) - 4)
        + chunk
        + struct.pack(">I", zlib.crc32(chunk))
        + file[at:]
    )


def _into_jpeg(file: bytes, text: bytes) -> bytes:
    at = 4 + int.from_bytes(file[4:6], "big")  # after JFIF's segment
    pieces = (_KEY + text[start : start + _JPEG_PIECE] for start in range(0, len(text), _JPEG_PIECE))
    comments = (b"\xff\xfe" + struct.pack(">H", len(piece) + 2) + piece for piece in pieces)
    return file[:at] + b"".join(comments) + file[at:]


def _into_webp(file: bytes, text: bytes, width: int, height: int) -> bytes:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return kind + struct.pack("<I", len(data)) + data + bytes(len(data) % 2)

    # Only the extended layout may have further chunks.
    canvas = bytes(4) + (width - 1).to_bytes(3, "little") + (height - 1).to_bytes(3, "little")
    return chunk(b"RIFF", b"WEBP" + chunk(b"VP8X", canvas) + file[12:] + chunk(b"OMNI", _KEY + text))
