"""Earlier turns, as chat pages and gateways send them back."""

import json

import pytest

from triton_omni import InvalidArgument
from triton_omni.api.history import TextPart, read_history

ONE, TWO = (f"data:image/png;base64,{letter * 40}+/==" for letter in "AB")


def attached(url):
    return {"type": "image_url", "image_url": {"url": url}, "index": 0}


def read(**turn):
    parts = read_history(json.dumps([{"role": "assistant", **turn}]))
    return [part.text if isinstance(part, TextPart) else part.data for _, part in parts]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ({"content": f"![image]({ONE})"}, [ONE.encode()]),
        ({"content": f"![image]({ONE})", "images": [attached(ONE)]}, [ONE.encode()]),
        ({"content": [attached(ONE)], "images": [attached(ONE)]}, [ONE.encode()]),
        ({"content": "", "images": [attached(ONE)]}, [ONE.encode()]),
        ({"images": [attached(ONE)]}, [ONE.encode()]),
        ({"content": [{"type": "text", "text": f"\n![]({ONE})\n"}]}, [ONE.encode()]),
        (
            {"content": f"Here:\n![a]({ONE})\n\n![b]({TWO}) Done"},
            ["Here:", ONE.encode(), TWO.encode(), "Done"],
        ),
        ({"content": f"![a]({ONE})", "images": [attached(ONE), attached(TWO)]}, [ONE.encode(), TWO.encode()]),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, ["No."]),
        ({}, [""]),
    ],
)
def test_an_assistants_turn(turn, expected):
    assert read(**turn) == expected


@pytest.mark.parametrize(
    ("role", "text"),
    [
        ("user", f"![image]({ONE})"),
        ("assistant", " Write ![a cat](cat.png) "),
        ("assistant", "Write ![a cat](data:image/png;base64,...)"),
        ("assistant", "![" * 200_000),  # a quadratic search would not end
        ("assistant", "![](data:image/png;base64," * 50_000),
    ],
    ids=lambda value: value[:20],
)
def test_other_text_stays_as_it_is(role, text):
    assert read(role=role, content=text) == [text]


@pytest.mark.parametrize(
    ("turn", "message"),
    [
        ({"role": "user", "contnet": "hi"}, r"messages\[0\] has no content"),
        ({"images": ["AAAA"]}, r"messages\[0\].images must list image_url parts"),
    ],
)
def test_what_would_be_lost_is_refused(turn, message):
    with pytest.raises(InvalidArgument, match=message):
        read(**turn)
