"""Penalties, log-probabilities and constraints through `Pipeline`, from the inputs to the result."""

import json
import re
from types import SimpleNamespace

import jsonschema
import pytest
from pydantic import BaseModel

from tests.support import reference, small
from tests.support.plain import PlainBagel
from triton_omni import InvalidArgument, Pipeline
from triton_omni.api.request import Request
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.coordinator.transcript import Transcript

CHAT = {"text_input": "hello", "modality": "text", "seed": 1, "temperature": 1.0}
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "sides": {"enum": [3, 4]}},
    "required": ["name", "sides"],
    "additionalProperties": False,
}


def test_a_penalised_text_and_its_logprobs_equal_a_plain_recomputation():
    plain, image, updates = PlainBagel(reference.CHECKPOINT), small.noise_image(1, (32, 32)), []
    turns = json.dumps([{"role": "user", "content": "Z17"}])
    inputs = {
        "frequency_penalty": 0.5,
        "presence_penalty": -0.25,
        "repetition_penalty": 1.5,
        "logit_bias": {40: 2},
    }
    inputs |= {"modality": "text", "max_tokens": 12, "ignore_eos": True, "logprobs": True, "top_logprobs": 3}
    with Pipeline(reference.CHECKPOINT, dtype="float32") as pipeline:
        result = pipeline.generate("what?", image, messages=turns, on_update=updates.append, **inputs)
    assert [entry for update in updates for entry in update.logprobs] == result.logprobs

    tokenizer, decoded, changed = plain.tokenizer, [], 0
    context = [plain.text("Z17"), *plain.source(image), plain.text("what?")]
    prompt = {*tokenizer.markers, *tokenizer.encode("Z17"), *tokenizer.encode("what?")}
    for entry in result.logprobs:
        logits = plain.logits(context, [tokenizer.markers.text_start, *decoded])
        logprobs, scores = logits.log_softmax(0), logits.tolist()
        scores[40] += 2
        for token in {*prompt, *decoded}:
            scores[token] *= 1 / 1.5 if scores[token] > 0 else 1.5
            scores[token] -= 0.5 * decoded.count(token) - 0.25 * (token in decoded)
        decoded.append(token := scores.index(max(scores)))
        changed += token != logits.argmax()
        expected = [token, *logprobs.topk(3).indices.tolist()]
        for given, each in zip([entry, *entry["top_logprobs"]], expected, strict=True):
            assert bytes(given["bytes"]) == tokenizer.spell(each)
            assert given["logprob"] == pytest.approx(float(logprobs[each]), abs=1e-4)
    assert result.text == tokenizer.decode(decoded) and len(decoded) == 12 and changed


def test_penalties_and_logprobs_go_on_past_a_trigger_as_if_unbroken(small_pipeline):
    inputs = {"think": True, "temperature": 1.0, "max_tokens": 60, "seed": 3, "ignore_eos": True}
    inputs |= {"width": 16, "height": 16, "num_inference_steps": 2, "logprobs": True}
    inputs |= {"presence_penalty": -2.0, "repetition_penalty": 0.5}
    whole = small_pipeline.generate("a car", **inputs)
    trigger = next(entry["token"] for entry in whole.logprobs[3:30] if entry["token"].isalnum())
    continued = small_pipeline.generate(
        "a car", **inputs, kv_transfer_token=trigger, stop_after_transfer=False
    )
    assert continued.text == whole.text
    assert len(continued.logprobs) == continued.info["usage"]["completion_tokens"] == 60


@pytest.mark.parametrize("seed", range(3))
def test_random_weights_answer_within_each_constraint(small_pipeline, seed):
    def answer(**constraint):
        result = small_pipeline.generate(**{**CHAT, "seed": seed}, **constraint)
        assert result.info["finish_reason"] == "stop"
        return result.text

    as_openai = answer(
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
    )
    jsonschema.validate(json.loads(as_openai), SCHEMA)
    assert answer(structured_outputs=json.dumps({"json": SCHEMA})) == as_openai
    assert re.fullmatch(r"[a-c]{3}-\d", answer(structured_outputs={"regex": r"[a-c]{3}-[0-9]"}))
    assert answer(structured_outputs={"choice": ['a "b"', "c|d"]}) in ('a "b"', "c|d")


@pytest.mark.parametrize("model", [None, reference.CHECKPOINT], ids=["toy", "random"])
def test_a_model_that_wants_to_end_closes_its_unbounded_values(model):
    class Shape(BaseModel, extra="forbid"):
        color: str
        sides: int

    with Pipeline(model, dtype="float32") as pipeline:
        asked = {"json": Shape.model_json_schema()}
        result = pipeline.generate("a red circle", modality="text", max_tokens=100, structured_outputs=asked)
    assert result.info["finish_reason"] == "stop"
    assert Shape.model_validate_json(result.text).color


def test_the_constraint_starts_after_the_thought(small_pipeline, plain):
    bias = dict.fromkeys(plain.tokenizer.encode("7"), 100)
    inputs = {
        **CHAT,
        "think": True,
        "max_tokens": 4,
        "logit_bias": bias,
        "structured_outputs": {"choice": ["a"]},
    }
    assert small_pipeline.generate(**inputs, answer_prefix="<think>").text == "7777"
    assert small_pipeline.generate(**inputs, answer_prefix="<think>7</think>").text == "a"


@pytest.mark.parametrize(("text", "count"), [("<think>777</think> 12", 19), ("<think>77", 9), ("<t12", 0)])
def test_a_thoughts_tokens_are_counted(text, count):
    tokenizer = Tokenizer(Checkpoint(reference.CHECKPOINT))
    plan = SimpleNamespace(request=Request(text_input="", modality="text", think=True))
    transcript = Transcript(plan, tokenizer, SimpleNamespace(begin_text=lambda: None), 0, ())
    transcript.ids += [token for letter in text for token in tokenizer.encode(letter)]
    assert transcript.count_thought_tokens() == count


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"logit_bias": {384: 1}}, "logit_bias has the token 384: this model's ids end at 383"),
        ({"logit_bias": {"cat": 1}}, "logit_bias is .*must map token ids to numbers"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "logit_bias is .*at most 1024 tokens"),
        ({"logit_bias": '{"1": NaN}'}, "logit_bias is .*must be a JSON object"),
        ({"top_logprobs": 1}, "top_logprobs is 1: it needs logprobs"),
        ({"repetition_penalty": 0}, "repetition_penalty is 0"),
        ({"response_format": {"type": "json_schema"}}, "response_format is .*json_schema.schema"),
        ({"response_format": {"type": "json_object"}, "modality": "image"}, "needs modality text"),
        ({"response_format": {"type": "json_object"}, "ignore_eos": True}, "needs ignore_eos to be off"),
        ({"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}}, "only one"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "exactly one of"),
        ({"structured_outputs": {"regex": "a("}}, "structured_outputs is "),
        ({"structured_outputs": {"json": {"type": "strin"}}}, "structured_outputs is "),
        ({"structured_outputs": {"choice": ["a" * 200_000]}}, "at most 131072"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(small_pipeline, inputs, message):
    with pytest.raises(InvalidArgument, match=message):
        small_pipeline.generate(**{**CHAT, **inputs})


def test_values_that_ask_for_nothing_are_left_out_of_info(small_pipeline):
    neutral = {"response_format": {"type": "text"}, "structured_outputs": {"json": None}, "logit_bias": "{}"}
    repeat = small_pipeline.generate(**CHAT, **neutral, max_tokens=1, min_p=0.5).info["request"]
    assert not neutral.keys() & repeat.keys() and repeat["min_p"] == 0.5
