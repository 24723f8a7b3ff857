"""Small ICC profiles, written out from their published numbers."""

import struct

import numpy as np

_D50 = (0.9642, 1.0, 0.8249)


def _fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def _xyz(numbers):
    return b"XYZ \0\0\0\0" + _fixed(*numbers)


def _profile(kind, space, connection, tags):
    tags = {b"wtpt": _xyz(_D50), **tags}
    table, data, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, content in tags.items():
        table += name + struct.pack(">II", start + len(data), len(content))
        data += content + bytes(-len(content) % 4)
    header = struct.pack(">I", start + len(data)) + b"\0\0\0\0\x02\x10\0\0" + kind + space + connection
    header = (header + bytes(12) + b"acsp").ljust(68, b"\0") + _fixed(*_D50)
    return header.ljust(128, b"\0") + table + data


def _curve(points):
    levels = np.linspace(0, 1, points)
    light = np.where(levels < 0.04045, levels / 12.92, ((levels + 0.055) / 1.055) ** 2.4)
    return b"curv\0\0\0\0" + struct.pack(">I", points) + (light * 65535).round().astype(">u2").tobytes()


def _display(red, green, blue, points=1024):
    tags = {b"rXYZ": _xyz(red), b"gXYZ": _xyz(green), b"bXYZ": _xyz(blue)}
    return _profile(
        b"mntr", b"RGB ", b"XYZ ", tags | dict.fromkeys((b"rTRC", b"gTRC", b"bTRC"), _curve(points))
    )


def _grey_inks():
    """Any ink at full strength prints black, but for cyan, which prints the grey of L* = 50."""
    lightness = [255, *[0] * 7, 128, *[0] * 7]
    table = bytes(channel for level in lightness for channel in (level, 128, 128))
    ramp, matrix = bytes(range(256)), _fixed(1, 0, 0, 0, 1, 0, 0, 0, 1)
    return b"mft1\0\0\0\0\x04\x03\x02\0" + matrix + 4 * ramp + table + 3 * ramp


DISPLAY_P3 = _display((0.51512, 0.24120, -0.00105), (0.29198, 0.69225, 0.04189), (0.15710, 0.06657, 0.78407))
_SRGB = (0.43607, 0.22249, 0.01392), (0.38515, 0.71687, 0.09708), (0.14307, 0.06061, 0.71410)
SRGB, COMPACT_SRGB = _display(*_SRGB), _display(*_SRGB, points=26)
LINEAR_GREY = _profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": b"curv\0\0\0\0\0\0\0\0"})
GREY_INKS = _profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": _grey_inks()})
