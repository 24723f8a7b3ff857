"""Tells a file's format from its first bytes, without parsing it."""

import re

# The keys are Pillow's names. No other format is read, as some of its plug-ins run programs like Ghostscript.
_READ = {
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c\x28\x34\x38\x40\x6c\x7c]\0\0\0",
    "TIFF": rb"(II[*+]\0|MM\0[*+])(?!....CR\x02)",
    "AVIF": rb"\0\0..ftyp(avi[fs]|m[is]f1(....){1,8}avi[fs])",
    "HEIF": rb"\0\0..ftyp(he[iv][cxms]|m[is]f1)",
}
# People often send these by mistake, so the refusal names them.
_REFUSED = {
    "a camera's raw file": rb"II\*\0....CR\x02|....ftypcrx |IIR[OS]|IIU\0|FUJIFILMCCD-RAW",
    "a video": rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ",
    "a JPEG XL file": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a PDF file": rb"%PDF-",
    "an HTML page": rb"(?i)(\xef\xbb\xbf)?\s{0,99}<(!doctype html|html)",
    "an SVG file": rb"(\xef\xbb\xbf)?\s{0,99}(<[?!].{0,999})?<svg",
}

ALLOWED = "a PNG, JPEG or WebP file (or GIF, BMP, TIFF, AVIF or HEIC)"


def readable(file: bytes) -> str | None:
    return _first_match(_READ, file)


def refused(file: bytes) -> str | None:
    """Name the format of a file that is not `readable`, if it is a common one."""
    return _first_match(_REFUSED, file)


def _first_match(signatures: dict[str, bytes], file: bytes) -> str | None:
    return next((name for name, start in signatures.items() if re.match(start, file, re.DOTALL)), None)
