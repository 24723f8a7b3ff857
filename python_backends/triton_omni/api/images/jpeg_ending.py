"""Tells a JPEG that lacks only its end marker, as some cameras write it, from one that is cut short.

With the marker added, libjpeg fills in missing data and only warns, and Pillow drops its warnings. So the
markers must show that the last interval of the last scan has begun, and the file is then decoded with several
fillers before the end marker. If that interval lacks data, the pixels depend on the filler. Only a
progressive scan's last bytes, where they say that the rest is blank, can be lost unnoticed.
"""

import io
import math
import random
import re
import struct

import xxhash
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

_END = b"\xff\xd9"
_SEGMENT = re.compile(rb"\xff([\x02-\xcf\xd8-\xfe])")  # any marker but those within a scan's data
_RESTART = re.compile(rb"\xff[\xd0-\xd7]")
_NOISE = random.Random(0).randbytes(4096).replace(b"\xff", b"")  # it outlasts the blocks beyond the edge
_FILLERS = [bytes([start]) + _NOISE[start:] for start in (0xAA, 0x6D, 0xFE, *range(0x14, 0xFF, 8))]
_BUDGET = 16_000_000  # in pixels and bytes; a large picture has time for only the first three fillers
# These quantisation tables show a coefficient's lowest bit where the file's own would hide it, as in white.
_TABLES = b"".join(b"\xff\xdb\0\x43" + bytes([table, 1] + [8] * 63) for table in range(4))


def completed(file: bytes, image: JpegImageFile) -> bytes | None:
    """Return `file` with its end marker, if that is all that it lacks. `image` is its header."""
    file = file.rstrip(b"\xff")  # half of the marker
    if file.endswith(_END) or not (found := _size_and_first_scan(file, image)):
        return None
    size, scan = found
    sides = struct.unpack_from(">HH", file, size)
    whole_blocks = struct.pack(">HH", *(math.ceil(side / 8) * 8 for side in sides))
    count = max(3, _BUDGET // (math.prod(sides) + len(file)))
    try:
        for tables, fillers in (_TABLES, _FILLERS[:count]), (b"", _FILLERS[: count // 2]):
            probe = file[:size] + whole_blocks + file[size + 4 : scan] + tables + file[scan:]
            unfilled = _digest(probe + _END, image)
            if any(_digest(probe + filler + _END, image) != unfilled for filler in fillers):
                return None
    except OSError:
        return None
    return file + _END


def _size_and_first_scan(file: bytes, image: JpegImageFile) -> tuple[int, int] | None:
    """Return where they are, or None if a scan or a restart interval is missing, or the end marker is not."""
    lacking = {(component[0], coefficient) for component in image.layer for coefficient in range(64)}
    at, size, scan, interval = 2, 0, 0, 0
    while (marker := _SEGMENT.search(file, at)) and marker[0] != _END:
        at = marker.end() + int.from_bytes(file[marker.end() : marker.end() + 2], "big")
        body = file[marker.end() + 2 : at]
        if marker[1] in b"\xc0\xc1\xc2" and not scan:
            size = marker.end() + 3
        elif marker[1] == b"\xdd":
            interval = int.from_bytes(body, "big")
        elif marker[1] == b"\xda" and size and at < len(file):
            scan, components = scan or marker.start(), body[1:-3:2]
            first, last, bits = body[-3:] if image.info.get("progressive") else (0, 63, 0)
            if not bits & 15:  # it has the coefficients' lowest bit
                lacking -= {(each, index) for each in components for index in range(first, last + 1)}
            if not lacking:
                begun = 1 + sum(1 for _ in _RESTART.finditer(file, at, len(file) - 1))
                is_short = interval and begun * interval < _units(file, size, components, image)
                return None if is_short or _END in file[at:] else (size, scan)
    return None


def _units(file: bytes, size: int, components: bytes, image: JpegImageFile) -> int:
    """Count a scan's minimum coded units, which are single blocks if it has one component."""
    sampling = {name: (down, across) for name, across, down, _ in image.layer}
    own = sampling[components[0]] if len(components) == 1 else (1, 1)
    most, sides = map(max, zip(*sampling.values(), strict=True)), struct.unpack_from(">HH", file, size)
    return math.prod(math.ceil(side * a / (8 * b)) for side, a, b in zip(sides, own, most, strict=True))


def _digest(file: bytes, like: JpegImageFile) -> bytes:
    with Image.open(io.BytesIO(file), formats=["JPEG"]) as image:
        image.draft("YCbCr", like.size if like.decoderconfig else None)  # at the scale of `like`
        return xxhash.xxh3_128_digest(image.tobytes())
