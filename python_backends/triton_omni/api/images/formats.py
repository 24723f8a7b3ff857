"""Tells a file's format from its first bytes, without parsing it."""

import re

# By Pillow's names. Only these are read: some of its other plug-ins run programs, such as Ghostscript.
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
_REFUSED = {
    "a camera's raw file": rb"II\*\0....CR\x02|....ftypcrx |IIR[OS]|IIU\0|FUJIFILMCCD-RAW",
    "a video": rb"....ftyp|\x1aE\xdf\xa3|RIFF....AVI ",
    "a JPEG XL file": rb"\xff\x0a|\0\0\0\x0cJXL ",
    "a JPEG 2000 file": rb"\xffO\xffQ|\0\0\0\x0cjP  ",
    "a PDF file": rb"%PDF-",
    "a PostScript or EPS file": rb"%!PS|\xc5\xd0\xd3\xc6",
    "an HTML page": rb"(?i)(\xef\xbb\xbf)?\s{0,99}<(!doctype html|html)",
    "an SVG file": rb"(\xef\xbb\xbf)?\s{0,99}(<[?!].{0,999})?<svg",
    "a Photoshop (PSD) file": rb"8BPS\0",
    "a GIMP (XCF) file": rb"gimp xcf ",
    "an icon (ICO or ICNS) file": rb"\0\0\x01\0[^\0]\0|icns\0",
    "an OpenEXR file": rb"v/1\x01",
    "a Radiance HDR file": rb"#\?(RADIANCE|RGBE)",
    "a Netpbm (PPM, PGM or PBM) file": rb"P[1-6]\s{1,9}[#\d]",
    "a DDS file": rb"DDS \x7c",
    "a QOI file": rb"qoif\0",
    "a DICOM file": rb".{128}DICM\x02\0",
    "a TGA file": rb"\0[\0\x01][\x01-\x03\x09-\x0b]\0\0",
    "a PCX file": rb"\x0a[\0-\x05]\x01",
    "a ZIP archive": rb"PK\x03\x04",
}

ALLOWED = "a PNG, JPEG or WebP file (or GIF, BMP, TIFF, AVIF or HEIC)"


def readable(file: bytes) -> str | None:
    return _first_match(_READ, file)


def refused(file: bytes) -> str | None:
    """What to call a file that is not `readable`."""
    return _first_match(_REFUSED, file)


def _first_match(signatures: dict[str, bytes], file: bytes) -> str | None:
    return next((name for name, start in signatures.items() if re.match(start, file, re.DOTALL)), None)
