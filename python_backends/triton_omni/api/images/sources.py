"""Reads the source images that Python callers pass: bytes, strings, paths and PIL images."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from PIL import Image

from triton_omni.api import images
from triton_omni.api.errors import InvalidArgument, quote

Source = bytes | str | Path | Image.Image


def read_sources(sources: Source | Iterable[Source] | None) -> list[bytes]:
    """A string is a path, unless it is an http(s) URL, or looks like base64 and names no file."""
    listed = [sources] if isinstance(sources, Source) else sources or ()
    return [_read(source, f"images[{index}]") for index, source in enumerate(listed)]


def read_mask(mask: Source | None) -> bytes | None:
    if isinstance(mask, Image.Image):  # a source would be flattened
        pixels = images.load(mask, "mask").convert("RGBA" if mask.has_transparency_data else "RGB")
        return images.encode(images.upright(pixels, mask), "png")
    return None if mask is None else _read(mask, "mask")


def is_path(text: str, folder: Path = Path()) -> bool:
    if images.is_url(text[:256].encode(errors="replace")):
        return False
    has_suffix = len(text) < 4096 and re.fullmatch(r"[^:]*\.\w{3,4}", text)  # base64 has no dots
    is_short = 0 < len(text) < 4096
    return bool(has_suffix) or (is_short and os.path.exists(folder / text))  # noqa: PTH110 (Path can raise)


def _read(source: object, field: str) -> bytes:
    if isinstance(source, Image.Image):
        return images.encode(images.decode(source, field), "png")
    if isinstance(source, bytes):
        return source
    if not isinstance(source, str | Path):
        raise InvalidArgument(f"{field} is {quote(source)}: must be bytes, a path or a PIL image")
    if isinstance(source, str) and not is_path(source):
        return source.encode(errors="replace")
    try:
        return Path(source).read_bytes()
    except (OSError, ValueError) as error:  # a name with a NUL in it raises ValueError
        reason = getattr(error, "strerror", error)
        raise InvalidArgument(f"{field}: cannot read {source}: {reason}") from None
