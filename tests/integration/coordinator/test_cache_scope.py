"""No caller can confirm a guess at another's words through the span cache."""

import pytest

from tests.integration.coordinator.test_span_cache import history, hits
from tests.support.workload import CHAT, EDIT, PICTURE, RED, WIDE

QUESTION = {**CHAT, "images": [RED]}
THINKING = {**PICTURE, "think": True, "max_tokens": 2}
SCOPES = ("cache_salt", "user", "safety_identifier", "prompt_cache_key")


def observed(rig, inputs):
    """All that a caller could tell a hit by: `info`, the metrics, and the work that takes the time."""
    jobs, before = len(rig.stages.ar.jobs), rig.metrics.values.copy()
    info = rig.start(inputs).result().info
    work = [len(job.ids) for job in rig.stages.ar.jobs[jobs:]]
    growth = [rig.metrics.values[name] - before[name] for name in ("cache_hits_total", "span_cache_bytes")]
    return info["cached_tokens"], info["spans"], growth, work


# For a secret, what its owner sends, and what a stranger sends to test a guess.
CONVERSATIONS = {
    "history": lambda text: [{**CHAT, "messages": history([text])}] * 2,
    "a prompt": lambda text: [{**PICTURE, "text_input": text}] * 2,
    "a prompt as history": lambda text: [
        {**PICTURE, "text_input": text},
        {**CHAT, "messages": history([text])},
    ],
    "a negative prompt": lambda text: [{**PICTURE, "negative_prompt": text}] * 2,
    "after the think prompt": lambda text: [{**THINKING, "text_input": text}] * 2,
    "after a picture that both have": lambda text: [{**EDIT, "text_input": text}] * 2,
    "before a picture that the stranger lacks": lambda text: [
        {**QUESTION, "messages": history([text])},
        {**QUESTION, "messages": history([text]), "images": [WIDE]},
    ],
}


@pytest.mark.parametrize("where", CONVERSATIONS)
def test_a_right_guess_at_anothers_words_looks_like_a_wrong_one(rig, where):
    (owners, right), (_, wrong) = map(CONVERSATIONS[where], ["my pin is 4711", "my pin is 1234"])
    rig.answer(owners)
    assert observed(rig, right) == observed(rig, wrong)
    rig.assert_idle()


def test_without_a_scope_only_what_leads_to_a_picture_is_kept_and_reused(rig):
    rig.answer({**CHAT, "messages": history(["hello"])})
    assert rig.metrics.values["span_cache_bytes"] == 0
    asked = {**QUESTION, "think": True, "messages": history(["look at this"])}
    assert [hits(rig, asked) for _ in range(2)] == [[False] * 4, [True, True, True, False]]
    assert hits(rig, {**asked, "images": [WIDE]}) == [True, False, False, False]


def test_a_blank_value_names_no_scope(rig):
    picture = {**PICTURE, "user": " "}
    assert [any(hits(rig, picture)) for _ in range(2)] == [False, False]


@pytest.mark.parametrize("name", SCOPES)
def test_a_scope_has_hits_on_text_too_and_shares_none_with_another(rig, name):
    edit = {**EDIT, name: "ann"}
    rig.answer(edit)
    assert hits(rig, edit) == [True] * 4
    others = [{name: "bob"}, {name: ""}, *({name: "ann", other: "x"} for other in SCOPES if other != name)]
    others.append({SCOPES[SCOPES.index(name) - 1]: "ann"})
    assert not any(any(hits(rig, EDIT | other)) for other in others)
