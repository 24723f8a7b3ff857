"""Holds a response's events against the SDK's own types, and against the order that OpenAI sends them in."""

import json
import re

from openai.types.responses import ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

_EVENT = TypeAdapter(ResponseStreamEvent)
# `error` makes the SDK raise. The log-probabilities of a delta have no `bytes` in its types.
_OUR_KEYS = {"info", "latent", "error", "bytes"}
_LIFE_OF_AN_ITEM = re.compile(
    r"output_item.added ("
    r"(content_part|reasoning_summary_part).added (\w+_text.delta )*\w+_text.done \2.done |"
    r"(image_generation_call).in_progress \4.generating (\4.partial_image )*\4.completed "
    r")output_item.done"
)


def _undeclared(value):
    if isinstance(value, BaseModel):
        return {*value.model_extra} | _undeclared([getattr(value, name) for name in type(value).model_fields])
    return set().union(*map(_undeclared, value)) if isinstance(value, list) else set()


def typed(events):
    """Validate each event, which the SDK's clients do not."""
    parsed = [_EVENT.validate_json(json.dumps(event), strict=True) for event in events]
    assert _undeclared(parsed) <= _OUR_KEYS
    assert [event.sequence_number for event in parsed] == list(range(len(parsed)))
    assert [event.type for event in parsed[:2]] == ["response.created", "response.in_progress"]
    return parsed


def final_response(events):
    """Return the last event's response, once it is shown that the other events add up to it."""
    _, _, *middle, last = typed(events)
    assert last.type == f"response.{last.response.status}"
    assert {event.output_index for event in middle} == set(range(len(last.response.output)))
    for index, item in enumerate(last.response.output):
        own = [event for event in middle if event.output_index == index]
        assert _LIFE_OF_AN_ITEM.fullmatch(" ".join(event.type.removeprefix("response.") for event in own))
        assert (own[0].item.status, own[-1].item) == ("in_progress", item)
        assert {own[0].item.id, *(event.item_id for event in own[1:-1])} == {item.id}
        if item.type != "image_generation_call":
            (part,) = item.content or item.summary
            assert "".join(getattr(event, "delta", "") for event in own) == own[-3].text == part.text
    return last.response
