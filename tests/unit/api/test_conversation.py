"""Earlier turns, as chat pages and gateways send them back."""

import json

import pytest

from triton_omni import InvalidArgument
from triton_omni.api.conversation import TextPart, parse_turns, parts_of, split_off_prompt

ONE, TWO = (f"data:image/png;base64,{letter * 40}+/==" for letter in "AB")
CALL = {"name": "add", "arguments": '{"a": 1}'}


def attached(url):
    return {"type": "image_url", "image_url": {"url": url}, "index": 0}


def read(**turn):
    return contents(parts_of(parse_turns(json.dumps([{"role": "assistant", **turn}]))))


def contents(parts):
    return [part.text if isinstance(part, TextPart) else part.data for part in parts]


def given(*items):
    """Bytes stand for a picture."""
    return [
        attached(each.decode()) if isinstance(each, bytes) else {"type": "text", "text": each}
        for each in items
    ]


@pytest.mark.parametrize("role", ["system", "user"])
@pytest.mark.parametrize(
    ("sent", "before_prompt", "prompt"),
    [
        (["what?", b"1", b"2"], [b"1", b"2"], ["what?"]),
        ([b"1", "what?", b"2"], [b"1", b"2"], ["what?"]),
        (["first", b"1", "what color?"], ["first", b"1"], ["what color?"]),
        (["is", b"1", "like", b"2"], ["is", b"1", "like", b"2"], []),
        ([b"1", "look", "closely"], [b"1"], ["look", "closely"]),
        ([b"1"], [b"1"], []),
        (["what?", b"1", ""], [b"1"], ["what?", ""]),
    ],
)
def test_history_and_the_last_turn_have_one_order(role, sent, before_prompt, prompt):
    assert read(role=role, content=given(*sent)) == before_prompt + prompt
    parts, text = split_off_prompt(parts_of(parse_turns([{"role": role, "content": given(*sent)}])))
    assert (contents(parts), text) == (before_prompt, "\n".join(prompt))


def test_a_part_that_has_moved_keeps_its_name():
    parts = parts_of(parse_turns([{"role": "user", "content": given("what?", b"1")}]))
    assert [part.field for part in parts] == ["messages[0].content[1]", "messages[0].content[0]"]


@pytest.mark.parametrize(
    ("turn", "expected"),
    [
        ({"content": f"![image]({ONE})"}, [ONE.encode()]),
        ({"content": f"![image]({ONE})", "images": [attached(ONE)]}, [ONE.encode()]),
        ({"content": [attached(ONE)], "images": [attached(ONE)]}, [ONE.encode()]),
        ({"content": "", "images": [attached(ONE)]}, [ONE.encode()]),
        ({"images": [attached(ONE)]}, [ONE.encode()]),
        ({"content": "A plan", "images": [attached(ONE)]}, ["A plan", ONE.encode()]),
        ({"content": [{"type": "text", "text": f"\n![]({ONE})\n"}]}, [ONE.encode()]),
        (
            {"content": f"Here:\n![a]({ONE})\n\n![b]({TWO}) Done"},
            ["Here:", ONE.encode(), TWO.encode(), "Done"],
        ),
        ({"content": f"![a]({ONE})", "images": [attached(ONE), attached(TWO)]}, [ONE.encode(), TWO.encode()]),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, ["No."]),
        ({}, [""]),
        ({"content": [{"type": "reasoning", "reasoning": "hm"}, *given("So.")]}, ["So."]),
        (
            {"content": [{"type": "reasoning", "text": "hm"}, {"type": "redacted_thinking", "data": "x"}]},
            [""],
        ),
        ({"content": "So.", "reasoning_content": "hm", "tool_calls": None, "parsed": {"a": 1}}, ["So."]),
        ({"content": None, "tool_calls": [{"id": "1", "function": CALL}]}, ['add({"a": 1})']),
        ({"content": "So.", "function_call": CALL}, ["So.", 'add({"a": 1})']),
        ({"content": "", "tool_calls": [{"custom": {"name": "run", "input": "ls"}}]}, ["run(ls)"]),
        ({"role": "tool", "tool_call_id": "1", "content": given("2")}, ["2"]),
        ({"role": "function", "name": "add", "content": None}, [""]),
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
        ({"tool_calls": [{"id": "1"}]}, r"messages\[0\].tool_calls must each have a function"),
        ({"images": ["AAAA"]}, r"messages\[0\].images must list image_url parts"),
    ],
)
def test_what_would_be_lost_is_refused(turn, message):
    with pytest.raises(InvalidArgument, match=message):
        read(**turn)
