"""A form's parts, whether or not they have file names."""

import asyncio

import pytest
from starlette.exceptions import HTTPException
from starlette.requests import Request

from tests.support import small
from tests.support.image_forms import RGB
from triton_omni.serving.openai.http.body import read_fields
from triton_omni.settings import Settings

PICTURE = small.as_file(RGB.copy())


def read(*parts, content_type=b"multipart/form-data; boundary=edge"):
    start = b"--edge\r\nContent-Disposition: form-data; "
    body = b"".join(start + names.encode() + b"\r\n\r\n" + data + b"\r\n" for names, data in parts)
    body += b"--edge--\r\n"
    pieces = [body[at : at + 1000] for at in range(0, len(body), 1000)]

    async def receive():
        return {"type": "http.request", "body": pieces.pop(0), "more_body": bool(pieces)}

    request = Request({"type": "http", "headers": [(b"content-type", content_type)]}, receive)
    return asyncio.run(read_fields(request, Settings()))


@pytest.mark.parametrize("name", ["image", "image[]", "images", "mask"])
@pytest.mark.parametrize("file", [PICTURE, "GIF89a\u00e9".encode()], ids=["PNG", "valid as UTF-8"])
def test_a_picture_without_a_file_name_keeps_its_bytes_and_text_stays_text(name, file):
    fields = read(('name="prompt"', "caf\u00e9".encode()), (f'name="{name}"', file))
    assert fields == {"prompt": "caf\u00e9", name.removesuffix("[]"): file}


def test_pictures_keep_their_order_however_they_are_sent():
    name = 'name="image[]"'
    fields = read((name, PICTURE), (f'{name}; filename="a.png"', PICTURE[::-1]), (name, b"aGk="))
    assert fields == {"image": [PICTURE, PICTURE[::-1], "aGk="]}


def test_a_form_without_a_boundary_is_a_bad_request():
    with pytest.raises(HTTPException, match="400: Missing boundary"):
        read(content_type=b"multipart/form-data")
