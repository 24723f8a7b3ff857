"""Constrained output through llguidance: a constraint becomes a grammar, and a grammar masks tokens."""

import json
import os
import re
import subprocess
import sys
import threading
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, Literal

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper, regex_to_lark

from triton_omni.api.errors import InvalidArgument, StageFailed, quote
from triton_omni.api.json_inputs import Constraint
from triton_omni.bagel.files import grammar_trial
from triton_omni.bagel.files.tokenizer import THOUGHT_CLOSING, THOUGHT_OPENING, Tokenizer

Thought = Literal["none", "optional", "open"]

_TRIAL_S = 30  # by the clock, on a busy host; the trial limits its own CPU time
_TRIALS = threading.BoundedSemaphore(4)  # each may take half a gigabyte
# With free white space, a weak model writes nothing else.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_BEFORE_ANSWER = {"none": "", "optional": "(opening thought GAP?)?", "open": "thought GAP?"}
# Forcing would allow only the tokeniser's own spelling of fixed text, which a normaliser can change.
_FRAME = rf"""
%llguidance {{"no_forcing": true}}
GAP: /[ \n]{{1,4}}/
opening[lazy]: GAP? "{THOUGHT_OPENING}"
thought[lazy]: /(?s:.*)/ "{THOUGHT_CLOSING}"
"""
_CAUSES = {
    "^NoExtension": "unsatisfiable: no text matches it",
    "^Unsatisfiable": "unsatisfiable: {}",
    "^(Unimplemented|Unknown format|oneOf)": "not supported: {}",
    "fuel|too (large|big|many|complex)|TooComplex|limit|exceed|max is": "too large or too complex: {}",
    "": "not valid: {}",
}


class Matcher:
    """Follows one text through its grammar. The closing marker is allowed wherever the text may end."""

    def __init__(self, vocabulary: LLTokenizer, grammar: str) -> None:
        self._matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=grammar_trial.LIMITS)
        self.end = vocabulary.eos_token
        self.closer: int | None = None  # in JSON, the next token that would end the current value
        letters = '"}],\n' if '"json_schema":' in grammar else ""
        self._punctuation = {letter: vocabulary.greedy_tokenize(letter)[0] for letter in letters}

    def mask_after(self, token: int | None) -> bytes:
        """Take the text's next token, or None at its start. Return a bit for each token that may follow."""
        if token is not None:
            self._matcher.consume_token(token)
        mask = self._matcher.compute_bitmask()
        if error := self._matcher.get_error():
            raise InvalidArgument(f"the answer's constraint is {_cause(error)}")
        self.closer = self._find_closer(mask)
        return mask

    def _find_closer(self, mask: bytes) -> int | None:
        def allows(token: int) -> int:
            return mask[token // 8] >> token % 8 & 1

        allowed = {letter for letter, token in self._punctuation.items() if allows(token)}
        if allows(self.end) or "\n" in allowed:  # the JSON is whole, or has not begun
            return None
        order = '"' if allowed >= {"}", "]"} else '}],"'  # only a string allows both brackets
        return next((self._punctuation[letter] for letter in order if letter in allowed), None)


class Grammars:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def compile(
        self, constraint: Constraint, field: str, thought: Thought, scope: tuple[str, ...] = ()
    ) -> str:
        """Return the grammar of a text that matches `constraint` after its thought, or refuse `field`.

        A trial is remembered only within its cache `scope`, or its time would tell what others have sent.
        """
        answer = {"name": "answer", **_answer(constraint, field)}

        def after(start: str) -> str:
            return json.dumps({"grammars": [{"lark_grammar": f"{_FRAME}start: {start} @answer"}, answer]})

        try:
            cause = _why_unusable(after(""), scope)  # a thought would hide that nothing can follow it
        except _Killed:
            cause = "too large or too complex: compiling it takes too much time or memory"
        if cause:
            raise InvalidArgument(f"{field} is {cause}")
        return after(_BEFORE_ANSWER[thought])

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        """The index that matchers need. Building it holds the GIL, so a stage does that before it serves."""
        tokenizer = self._tokenizer
        special, end = tokenizer.special_ids(), tokenizer.markers.text_end
        # A token without bytes is never allowed.
        tokens = [b"" if id in special else tokenizer.spell(id) for id in range(tokenizer.vocabulary)]
        facts = SimpleNamespace(tokens=tokens, eos_token_id=end, bos_token_id=None, special_token_ids=[end])
        return LLTokenizer(TokenizerWrapper(facts))


def _answer(constraint: Constraint, field: str) -> dict[str, Any]:
    kind, value = constraint
    if kind == "json":
        if "x-guidance" in value:
            raise InvalidArgument(f"{field} is not supported: a schema cannot set x-guidance")
        if _has_inexact_number(value):
            raise InvalidArgument(f"{field} is not supported: it has a whole number beyond 2**53")
        return {"json_schema": value | {"x-guidance": _JSON_OPTIONS}}
    if kind == "choice":
        value = "|".join("".join(rf"\x{{{ord(letter):x}}}" for letter in choice) for choice in value)
    elif (len(value) - len(value.rstrip("\\"))) % 2:  # llguidance would drop it
        raise InvalidArgument(f"{field} is not valid: the regex ends in a backslash")
    return {"lark_grammar": f"start: /{regex_to_lark(value or '()', 'dw')}/"}


def _has_inexact_number(schema: dict[str, Any]) -> bool:
    """llguidance would silently round such a number to a float."""
    numbers: list[str] = []
    json.loads(json.dumps(schema), parse_int=numbers.append)
    return any(abs(int(number)) > 2**53 for number in numbers)


class _Killed(Exception):
    """As an exception, this is not remembered: the signal may have come from elsewhere."""


@lru_cache(64)
def _why_unusable(grammar: str, scope: tuple[str, ...]) -> str:
    command = [sys.executable, "-S", grammar_trial.__file__]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    try:
        with _TRIALS:
            trial = subprocess.run(
                command, input=grammar.encode(), capture_output=True, env=environment, timeout=_TRIAL_S
            )
    except subprocess.TimeoutExpired:
        raise StageFailed(f"compiling the constraint took over {_TRIAL_S} s") from None
    if trial.returncode < 0:
        raise _Killed
    if trial.returncode:
        raise StageFailed(f"compiling the constraint failed: {quote(trial.stderr.strip()[-200:], 300)}")
    return _cause(trial.stdout.decode()) if trial.stdout else ""


def _cause(error: str) -> str:
    """Put llguidance's error on one short line. It can quote the user's whole pattern before the reason."""
    reason = (re.findall(r"^error: (.*)", error, re.MULTILINE) or error.splitlines())[0]
    cause = next(cause for pattern, cause in _CAUSES.items() if re.search(pattern, reason))
    without_advice = re.split(r"\. Enable |; either |; consider ", reason)[0]  # users cannot set its options
    return cause.format(quote(without_advice, 200))
