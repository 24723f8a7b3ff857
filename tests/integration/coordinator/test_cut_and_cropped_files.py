"""JPEGs without their end marker, and the crop box of AVIF and HEIC."""

import io
import re
import struct
from contextlib import closing, suppress
from itertools import product
from types import SimpleNamespace

import numpy as np
import pillow_heif
import pytest
from PIL import Image

from tests.support import small
from triton_omni import InvalidArgument
from triton_omni.api import images
from triton_omni.api.conversation import ImagePart, MaskPart
from triton_omni.api.images import Size
from triton_omni.coordinator.image_decoder import ImageDecoder
from triton_omni.settings import Settings

pillow_heif.register_heif_opener()

NO_DEADLINE = SimpleNamespace(check=lambda _: None)
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (49, 65, 3), np.uint8))
SMOOTH = NOISE.resize((6, 5)).resize(NOISE.size, Image.Resampling.BICUBIC)
JPEGS = {
    f"{name} {mode} {quality=} {progressive=} {restart=}": small.as_file(
        picture.convert(mode), "JPEG", quality=quality, progressive=progressive, restart_marker_blocks=restart
    )
    for (name, picture, mode, quality), progressive, restart in product(
        [
            ("noise", NOISE, "RGB", 100),
            ("noise", Image.merge("CMYK", [*NOISE.split(), NOISE.convert("L")]), "CMYK", 75),
            ("smooth", SMOOTH, "RGB", 75),
            ("smooth", SMOOTH, "L", 90),
        ],
        (False, True),
        (0, 2),
    )
}


@pytest.fixture(scope="module")
def read():
    with closing(ImageDecoder(small.CONFIG, Settings(), remembers=False)) as decoder:
        yield lambda file, size=None, kind=ImagePart: decoder.read(NO_DEADLINE, kind("it", file), size)


def decoded(file):
    return images.decode(images.open_header(file, "it"), "it").tobytes()


@pytest.mark.parametrize("form", JPEGS)
def test_a_jpeg_without_its_end_marker_has_the_same_pixels(read, form):
    file = JPEGS[form]
    assert decoded(file[:-2]) == decoded(file[:-1]) == decoded(file)
    assert read(file[:-2])[1].tobytes() == read(file)[1].tobytes()


@pytest.mark.parametrize("form", JPEGS)
def test_a_jpeg_that_lacks_bytes_an_interval_or_a_scan_is_damaged(form):
    file = JPEGS[form]
    scans = [match.start() for match in re.finditer(rb"\xff[\xda\xc4]", file)]
    restarts = [match.start() for match in re.finditer(rb"\xff[\xd0-\xd7]", file)][-9:]
    for end in *range(-12, -2), *scans, *restarts, *(start + 2 for start in restarts), len(file) // 2:
        with pytest.raises(InvalidArgument, match="it is damaged"):
            decoded(file[:end])


def test_a_cut_in_a_blank_part_passes_only_if_it_changes_no_pixel():
    """The last bytes of such a progressive scan can say no more than that nothing follows."""
    picture = SMOOTH.copy()
    picture.paste("white", (0, 24, 65, 49))
    file = small.as_file(picture, "JPEG", quality=30, progressive=True, restart_marker_blocks=2)
    outcomes = set()
    for end in range(file.rindex(b"\xff\xda"), len(file)):
        with suppress(InvalidArgument):
            outcomes.add(decoded(file[:end]))
    assert outcomes == {decoded(file)}


def test_a_thumbnails_markers_and_a_trailer_are_not_the_pictures():
    thumbnail = small.as_file(SMOOTH, "JPEG")
    file = small.as_file(NOISE.copy(), "JPEG", progressive=True, comment=thumbnail)
    assert decoded(file[:-2]) == decoded(file + b"a maker's notes") == decoded(file)
    with pytest.raises(InvalidArgument, match="it is damaged"):
        decoded(file[: file.rindex(b"\xff\xda")])


def box(kind, body):
    return struct.pack(">I4s", len(body) + 8, kind) + body


def with_properties(file, *properties):
    """Add essential properties to the first item of a file that Pillow wrote, and move its data's offsets."""
    file, added = bytearray(file), b"".join(properties)
    meta, iloc, iprp, ipco, ipma = (file.index(kind) - 4 for kind in b"meta iloc iprp ipco ipma".split())

    def grow(at, more):
        struct.pack_into(">I", file, at, struct.unpack_from(">I", file, at)[0] + more)

    at, known = ipco + 8, 0
    while at < ipma:
        at, known = at + struct.unpack_from(">I", file, at)[0], known + 1
    growth = len(added) + len(properties)
    for at, more in (meta, growth), (iprp, growth), (ipco, len(added)), (ipma, len(properties)):
        grow(at, more)
    for item in range(file[iloc + 15]):  # libheif writes a base offset, and libavif one for each extent
        grow(iloc + (20 + 18 * item if file[iloc + 13] else 22 + 14 * item), growth)
    end = ipma + 19 + file[ipma + 18]
    file[ipma + 18] += len(properties)
    file[end:end] = [0x80 + known + 1 + index for index in range(len(properties))]
    file[ipma:ipma] = added
    return bytes(file)


def clap(width=(40, 1), height=(30, 1), across=(-8, 1), down=(7, 1)):
    return box(b"clap", struct.pack(">4IiIiI", *width, *height, *across, *down))


GREY, SHOWN = NOISE.resize((64, 64)).convert("L"), (4, 24, 44, 54)
WHOLE = {
    "AVIF": small.as_file(GREY.copy(), "AVIF", quality=100),
    "HEIC": small.as_file(GREY.convert("RGB"), "HEIF", quality=-1, chroma=444, matrix_coefficients=0),
}
QUARTER_TURN, MIRROR = box(b"irot", b"\1"), box(b"imir", b"\1")
TURNED = GREY.crop(SHOWN).transpose(Image.Transpose.ROTATE_90)


@pytest.mark.parametrize("form", WHOLE)
@pytest.mark.parametrize(
    ("properties", "expected"),
    [
        ([clap()], GREY.crop(SHOWN)),
        ([clap((63, 1), (126, 2), (-1, 2), (1, 2))], GREY.crop((0, 1, 63, 64))),
        ([clap((64, 1), (64, 1), (0, 1), (0, 1))], GREY),
        ([clap(), QUARTER_TURN], TURNED),
        ([clap(), MIRROR], GREY.crop(SHOWN).transpose(Image.Transpose.FLIP_LEFT_RIGHT)),
        ([clap(), QUARTER_TURN, MIRROR], TURNED.transpose(Image.Transpose.FLIP_LEFT_RIGHT)),
    ],
    ids=["crop", "odd", "whole", "turned", "mirrored", "both"],
)
def test_the_crop_box_is_applied_before_any_turn(read, form, properties, expected):
    file = with_properties(WHOLE[form], *properties)
    size, picture = read(file)
    assert size == expected.size
    assert picture.tobytes() == read(small.as_file(expected))[1].tobytes()
    assert images.decode(Image.open(io.BytesIO(file)), "it").tobytes() == expected.convert("RGB").tobytes()


def test_a_mask_is_cropped_too(read):
    marked = GREY.point(lambda level: 255 * (level > 128))
    file = small.as_file(Image.merge("RGBA", [marked] * 4), "AVIF", quality=100)
    size, alpha = read(with_properties(file, clap()), Size(40, 30), MaskPart)
    assert (size, alpha.tobytes()) == ((40, 30), marked.crop(SHOWN).tobytes())


@pytest.mark.parametrize(
    "properties",
    [
        [clap(across=(-13, 1))],
        [clap(down=(18, 1))],
        [clap(width=(81, 2))],
        [clap(across=(1, 2))],
        [clap(width=(0, 1))],
        [clap(width=(40, 0))],
        [QUARTER_TURN, clap()],
    ],
)
def test_a_crop_that_cannot_be_honoured_is_refused_by_name(read, properties):
    with pytest.raises(InvalidArgument, match=r"it has an AVIF crop box \(clap\)"):
        read(with_properties(WHOLE["AVIF"], *properties))
