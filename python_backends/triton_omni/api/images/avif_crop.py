"""Reads an AVIF's crop box, `clap`, which libavif leaves to its caller and Pillow ignores."""

import struct
from collections.abc import Iterator
from fractions import Fraction

from PIL import Image
from PIL.AvifImagePlugin import AvifImageFile

from triton_omni.api.errors import InvalidArgument

_KEY = "clap"


def read_box(image: Image.Image, field: str) -> tuple[int, int, int, int] | None:
    """Return the part of `image` that is shown, unless all is. Call it before `load` closes the file."""
    if not isinstance(image, AvifImageFile):
        return None
    if image.fp and image.tile:
        image.fp.seek(0)
        try:
            image.info[_KEY] = _box(_properties(memoryview(image.fp.read())), *image.size)
        except (ValueError, LookupError, ZeroDivisionError, struct.error):
            problem = "an AVIF crop box (clap) that is damaged, or is not whole pixels within the picture"
            raise InvalidArgument(f"{field} has {problem}: export it again") from None
    return image.info.get(_KEY)


def _box(properties: list[tuple[bytes, memoryview]], width: int, height: int) -> tuple[int, ...] | None:
    transforms = [(kind, body) for kind, body in properties if kind in (b"clap", b"irot", b"imir")]
    if all(kind != b"clap" for kind, _ in transforms):
        return None
    if transforms[0][0] != b"clap":
        raise ValueError("the format requires the crop to come before a turn")
    numbers = struct.unpack(">4IiIiI", transforms[0][1])
    wide, high, across, down = map(Fraction, numbers[::2], numbers[1::2])  # offsets are between the centres
    if wide == width and high == height:
        return None
    left, top = across + (width - wide) / 2, down + (height - high) / 2
    box = (left, top, left + wide, top + high)
    if any(edge % 1 for edge in box) or not (0 <= left < box[2] <= width and 0 <= top < box[3] <= height):
        raise ValueError("it is not whole pixels within the picture")
    return tuple(map(int, box))


def _properties(file: memoryview) -> list[tuple[bytes, memoryview]]:
    """Return the primary item's properties in their order, or none if no item has a crop box."""
    meta = dict(_boxes(next((body[4:] for kind, body in _boxes(file) if kind == b"meta"), file[:0])))
    tables = list(_boxes(meta.get(b"iprp", file[:0])))
    known = list(_boxes(dict(tables).get(b"ipco", file[:0])))
    if b"clap" not in dict(known):
        return []
    primary = int.from_bytes(meta[b"pitm"][4:], "big")
    for table in (body for kind, body in tables if kind == b"ipma"):
        item_layout, at = "I" if table[0] else "H", 8
        index_layout, mask = ("H", 0x7FFF) if table[3] & 1 else ("B", 0x7F)
        while at < len(table):
            item, count = struct.unpack_from(f">{item_layout}B", table, at)
            entry = struct.Struct(f">{item_layout}B{count}{index_layout}")
            if item == primary:
                indices = (index & mask for index in entry.unpack_from(table, at)[2:])
                return [known[index - 1] for index in indices if index]
            at += entry.size
    return []


def _boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview]]:
    while len(data) >= 8:
        size, kind = struct.unpack_from(">I4s", data)
        start, end = (16, int.from_bytes(data[8:16], "big")) if size == 1 else (8, size or len(data))
        yield kind, data[start:end]
        data = data[max(start, end) :]
