"""Small files that cost a careless reader minutes or gigabytes."""

import struct
import zlib

from tests.support.small import as_file, noise_image


def chunk(kind, data=b""):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def thin_png(height=64_000_000):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, height, 8, 0, 0, 0, 0))
    return (
        b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", zlib.compress(bytes(2 * height), 1)) + chunk(b"IEND")
    )


def padded_png(before_the_pixels=True, count=2_700_000):
    file = as_file(noise_image(size=(64, 64)))
    at = 33 if before_the_pixels else len(file) - 12
    return file[:at] + chunk(b"prVt") * count + file[at:]


def padded_jpeg():
    file = as_file(noise_image(size=(64, 64)), "JPEG")
    return file[:2] + b"\xff\xfe\x00\x02" * 8_000_000 + file[2:]


def jpeg_of_many_scans():
    file = as_file(noise_image(size=(8, 8)).resize((1500, 1500)).point(lambda _: 0), "JPEG", progressive=True)
    return file[:-2] + file[file.rindex(b"\xff\xda") : -2] * 300_000 + file[-2:]


def jpeg_whose_tags_all_name_the_same_bytes(tags=5000):
    """Each of them is read into memory of its own: 10 GB."""
    entries = b"".join(struct.pack("<HHII", 1000 + tag, 7, 2_000_000, 8) for tag in range(tags))
    exif = (b"II*\0\x08\0\0\0" + struct.pack("<H", tags) + entries).ljust(2_100_000, b"\0")
    parts = (b"Exif\0\0" + exif[at : at + 65_000] for at in range(0, len(exif), 65_000))
    file = as_file(noise_image(size=(64, 64)), "JPEG")
    return file[:2] + b"".join(b"\xff\xe1" + struct.pack(">H", len(x) + 2) + x for x in parts) + file[2:]
