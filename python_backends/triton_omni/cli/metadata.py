"""Stores the inputs that made a picture in its file, and reads them back.

Pillow writes metadata only while it encodes, and encoding a JPEG or WebP file again would change its pixels.
So the metadata is inserted into the file that the server returned.
"""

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

# These inputs do not change the output, and the cache scope is a secret.
WITHOUT_EFFECT = {*CACHE_SCOPE, "timeout_ms", "priority", "previews"}

_KEY = b"triton-omni\0"  # it precedes the JSON in every format, and JSON cannot contain it
_JPEG_PIECE = 65_000  # a comment's length has 16 bits, so longer JSON takes several comments


class Recipe(msgspec.Struct, omit_defaults=True):
    request: dict[str, Any]
    fingerprint: dict[str, Any]
    images: int  # a count, as source images and earlier turns are too large and too private to store
    messages: bool
    lora: dict[str, Any] | None = None  # with the digest, as the name may later mean another adapter
    mask: bool = False

    def has_the_model_of(self, result: Result) -> bool:
        """An adapter with another name is not a difference, because the caller chose it."""
        then, now = self.lora or {}, result.info.get("lora", {})
        replaced = then.get("name") == now.get("name") and then.get("digest") != now.get("digest")
        stored, current = self.fingerprint, result.info["fingerprint"]
        alike = all(stored[key] == current.get(key) for key in stored.keys() - {"version", "weights"})
        return alike and same_weights(stored.get("weights", ""), current["weights"]) and not replaced


def embed(result: Result, request: Request, source_count: int, has_mask: bool = False) -> list[bytes]:
    """Return each picture's file with the recipe of the whole answer inside."""
    left_out = {*WITHOUT_EFFECT, "return_latent"}
    if request.kv_transfer_criteria is None:  # so that its default still follows `think` under `--like`
        left_out.add("kv_transfer_criteria")
    inputs = {name: value for name, value in result.info["request"].items() if name not in left_out}
    info = result.info
    recipe = Recipe(
        inputs, info["fingerprint"], source_count, bool(request.messages), info.get("lora"), has_mask
    )
    text = json.dumps(msgspec.to_builtins(recipe)).encode("ascii")
    if request.output_format == "png":
        return [_into_png(file, text) for file in result.files]
    if request.output_format == "jpeg":
        return [_into_jpeg(file, text) for file in result.files]
    return [_into_webp(file, text, inputs["width"], inputs["height"]) for file in result.files]


def read(path: Path, has_images: bool, has_messages: bool, has_mask: bool = False) -> Recipe:
    """Read a picture's recipe. Raise if it needs sources, turns or a mask that the caller lacks."""
    try:
        _, found, rest = path.read_bytes().partition(_KEY)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    if not found:
        raise SetupError(f"{path} carries no settings: only `batch` and `generate --metadata` write them")
    text = re.sub(rb"(?s)\xff\xfe.." + _KEY, b"", rest).decode("latin-1")  # this joins a JPEG's comments
    try:
        recipe = msgspec.convert(json.JSONDecoder().raw_decode(text)[0], Recipe)
    except (ValueError, msgspec.ValidationError, RecursionError):
        raise SetupError(f"the settings in {path} are damaged") from None
    if recipe.images and not has_images:
        raise SetupError(f"{path} does not carry its source images ({recipe.images}); give them with --image")
    if recipe.messages and not has_messages:
        raise SetupError(f"{path} does not carry its earlier turns; give them with --messages")
    if recipe.mask and not has_mask:
        raise SetupError(f"{path} does not carry its mask; give it with --mask")
    return recipe


def _into_png(file: bytes, text: bytes) -> bytes:
    data, at = _KEY + text, 33  # after the header
    chunk = struct.pack(">I", len(data)) + b"tEXt" + data + struct.pack(">I", zlib.crc32(b"tEXt" + data))
    return file[:at] + chunk + file[at:]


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
