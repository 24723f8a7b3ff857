"""A conversation is parsed once into parts, and an answer is made of parts."""

import base64
import json

import pytest

from tests.support.workload import CHAT, PICTURE, RED, transfer_modes
from triton_omni.jobs import intake

PICTURE_PART = {"type": "image_url", "image_url": {"url": base64.b64encode(RED).decode()}}


def test_a_follow_up_question_finds_its_picture_in_the_cache(small_pipeline, monkeypatch):
    inputs, parse, parsed = {**CHAT, "cache_salt": "follow-up"}, intake.parse_turns, []
    first = small_pipeline.generate(**inputs, images=RED)
    asked = {"role": "user", "content": [{"type": "text", "text": CHAT["text_input"]}, PICTURE_PART]}
    messages = json.dumps([asked, {"role": "assistant", "content": first.text}])
    monkeypatch.setattr(intake, "parse_turns", lambda text: parsed.append(text) or parse(text))
    second = small_pipeline.generate(**inputs, messages=messages)
    assert second.info["spans"][0] == {**first.info["spans"][0], "kind": "vit", "cached": True}
    assert parsed == [messages]


@pytest.mark.parametrize(
    ("mode", "kinds"),
    [
        ("chat", ["text"]),
        ("picture", ["image"]),
        ("prefill_finished_stop", ["image"]),
        ("prefill_finished_continue", ["text", "image"]),
        ("special_token_stop", ["text", "image"]),
        ("special_token_continue", ["text", "image"]),
    ],
)
def test_each_event_names_its_part(small_pipeline, trigger, mode, kinds):
    inputs, updates = {"chat": CHAT, "picture": PICTURE, **transfer_modes(trigger)}[mode], []
    result = small_pipeline.generate(**inputs, previews=1, on_update=updates.append)
    assert result.info["parts"] == kinds
    assert result.parts == [{"text": result.text, "image": result.image}[kind] for kind in kinds]
    kind_of = {"text": "text", "step": "image", "preview": "image"}
    heard = {(update.part, kind_of[update.event]) for update in updates if update.event != "queued"}
    assert heard == set(enumerate(kinds))
