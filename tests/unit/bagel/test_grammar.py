"""Which texts a constraint's grammar allows, and which constraints are refused."""

import datetime
import json
import subprocess
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, Field

from tests.support import reference
from triton_omni.api.errors import InvalidArgument
from triton_omni.api.json_inputs import Constraint
from triton_omni.bagel import demo
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.grammar import Grammars, Matcher
from triton_omni.bagel.files.tokenizer import Tokenizer


class Cat(BaseModel):
    kind: Literal["cat"]
    born: datetime.date = Field(description="A day")


class Dog(BaseModel):
    kind: Literal["dog"]
    good: bool | None = True


class Home(BaseModel):
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]]


ANY_OBJECT, YES_OR_NO = Constraint("json", {"type": "object"}), Constraint("choice", ["Yes", "no"])


# The demo's tokeniser has tokens for a thought's tags, and lowers the case of what it encodes.
@pytest.fixture(scope="module", params=[reference.CHECKPOINT, demo.CHECKPOINT], ids=["reference", "demo"])
def tokenizer(request):
    return Tokenizer(Checkpoint(request.param))


def allowed(mask):
    return set(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0].tolist())


def matches(tokenizer, constraint, text, thought="none"):
    """Spell the text with its longest tokens, and see whether each is allowed, and then the end."""
    grammars, rest, token = Grammars(tokenizer), text.encode(), None
    matcher = Matcher(grammars.vocabulary, grammars.compile(constraint, "field", thought))
    spellings = {id: tokenizer.spell(id) for id in range(tokenizer.vocabulary)}
    never = {id for id, spelling in spellings.items() if not spelling} | tokenizer.special_ids()
    while True:
        following = allowed(matcher.mask_after(token))
        assert following & (never | set(tokenizer.markers)) <= {tokenizer.markers.text_end}
        if not rest:
            return tokenizer.markers.text_end in following
        starts = (id for id in spellings.keys() - never if rest.startswith(spellings[id]))
        if (token := max(starts, key=lambda id: len(spellings[id]))) not in following:
            return False
        rest = rest[len(spellings[token]) :]


@pytest.mark.parametrize(
    ("constraint", "thought", "good", "bad"),
    [
        (ANY_OBJECT, "none", ['{"a": [1, "é"],"b":{}}'], ["[]", '{"a":  1}', "{ }", "{} ", '{"a":1']),
        (
            Constraint("json", Home.model_json_schema()),
            "none",
            ['{"pets": [{"kind": "cat", "born": "2020-01-31"}, {"kind": "dog"}]}'],
            ['{"pets": [{"kind": "cat", "born": "soon"}]}', '{"pets": [{"kind": "cat"}]}'],
        ),
        (Constraint("regex", r"^\d+/ | /b$"), "none", ["12/ ", " /b"], ["12", "b", "٣/ "]),
        (Constraint("regex", "(?s).*"), "optional", ["", "a\n<", "<think></think>"], ["<think>a"]),
        (Constraint("regex", ""), "none", [""], ["a"]),
        (Constraint("choice", ["", 'a"|.\\', "/\n😀"]), "none", ["", 'a"|.\\', "/\n😀"], ["a", 'a"', "x\\"]),
        (YES_OR_NO, "none", ["Yes"], ["yes", "<think></think>no"]),
        (
            YES_OR_NO,
            "optional",
            ["no", "<think>é <\n</think>Yes", "\n<think></think>\n\nno"],
            [" no", "a</think>no", "<think>no", "<think></think>", "<think></think>a</think>no"],
        ),
        (ANY_OBJECT, "open", ["{a}</think>\n{}"], ["{}", "</think>" + " " * 5 + "{}"]),
    ],
)
def test_a_grammar_allows_exactly_the_texts_that_match(tokenizer, constraint, thought, good, bad):
    assert [text for text in good + bad if matches(tokenizer, constraint, text, thought)] == good


@pytest.mark.parametrize(
    ("text", "closer"),
    [("{", "}"), ('{"a": "b', '"'), ('{"a": [1', "]"), ('{"a": [1]', "}"), ("{}", None), ("<think>a", None)],
)
def test_the_token_that_closes_a_json_value(text, closer):
    grammars = Grammars(tokenizer := Tokenizer(Checkpoint(reference.CHECKPOINT)))
    matcher = Matcher(grammars.vocabulary, grammars.compile(ANY_OBJECT, "field", "optional"))
    for token in None, *tokenizer.encode(text):
        matcher.mask_after(token)
    assert matcher.closer == (closer and tokenizer.encode(closer)[0])


def test_a_trial_is_remembered_within_its_scope_unless_a_signal_ended_it(monkeypatch):
    grammars, codes = Grammars(Tokenizer(Checkpoint(reference.CHECKPOINT))), [-15, 0, 0]
    monkeypatch.setattr(
        subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], codes.pop(0), b"")
    )
    with pytest.raises(InvalidArgument):
        grammars.compile(YES_OR_NO, "field", "none", ("a",))
    for scope, left in ("a", 1), ("a", 1), ("b", 0):
        grammars.compile(YES_OR_NO, "field", "none", (scope,))
        assert len(codes) == left


CHAIN = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(3000)} | {"3000": {}}


@pytest.mark.parametrize(
    ("kind", "value", "cause"),
    [
        ("json", {"type": 3}, "not valid: .*type must be"),
        ("json", {"type": "array", "uniqueItems": True}, "not supported: .*uniqueItems"),
        ("json", {"type": "string", "format": "line\nbreak"}, "not supported: .*format"),
        ("json", {"x-guidance": {"lenient": True}}, "not supported: .*x-guidance"),
        ("json", {"type": "integer", "minimum": 3, "maximum": 2}, "unsatisfiable: .*minimum"),
        ("json", {"$ref": "#"}, "unsatisfiable"),
        ("json", {"$defs": CHAIN, "$ref": "#/$defs/0"}, "too large or too complex"),  # overflows the stack
        ("json", {"type": "integer", "multipleOf": 999_999_937}, "too large or too complex: .*fuel"),
        ("json", {"enum": [2**53 + 1]}, "not supported: .*beyond"),
        (
            "json",
            {"properties": {f"p{n}": {} for n in range(600)}, "type": "object"},
            "too large or too complex",
        ),
        ("regex", "(?=é)", "not valid: .*look-around"),
        ("regex", "a\\", "not valid: .*backslash"),
        pytest.param("regex", "a?" * 60_000, "too large or too complex", id="slow"),
    ],
)
def test_a_constraint_that_cannot_be_enforced_is_refused_by_name(kind, value, cause):
    grammars = Grammars(Tokenizer(Checkpoint(reference.CHECKPOINT)))
    with pytest.raises(InvalidArgument, match=f"^invalid_argument: field is {cause}") as refusal:
        grammars.compile(Constraint(kind, value), "field", "open")
    assert refusal.value.detail.isascii()
    assert refusal.value.detail.isprintable()


def test_a_schema_cannot_refer_to_another_document(tokenizer, tmp_path):
    (other := tmp_path / "other.json").write_text(json.dumps({"type": "null"}))
    with pytest.raises(InvalidArgument, match="field is not valid"):
        Grammars(tokenizer).compile(Constraint("json", {"$ref": other.as_uri()}), "field", "none")
