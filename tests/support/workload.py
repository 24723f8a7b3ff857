"""Requests for the small checkpoint."""

import base64

from tests.support import small

RED = small.as_file(small.noise_image(1, (64, 64)))
WIDE = small.as_file(small.noise_image(2, (64, 32)))
CORNER = base64.b64encode(small.as_file(small.mask((64, 32), (0, 0, 20, 20)))).decode()  # of `WIDE`
LONG_PROMPT = "0123456789" * 28  # a token a digit, so more than one chunk
TIGHT_POOL = 320  # tokens: the long prompt, or at most two of the edits of `mixed`

PICTURE = {"text_input": "a cat", "seed": 1, "width": 16, "height": 16, "num_inference_steps": 3}
EDIT = {"text_input": "make it blue", "images": [RED], "seed": 2, "num_inference_steps": 3}
THINKING_EDIT = {**EDIT, "think": True, "max_tokens": 4, "ignore_eos": True}
ROOM_FOR_ONE_EDIT = 120_000  # bytes of the store, in float32
CHAT = {"text_input": "hello", "modality": "text", "max_tokens": 6, "ignore_eos": True}

# Together with `ENDLESS_FLAGS`, it runs until something stops it.
ENDLESS_PICTURE = {**EDIT, "width": 16, "height": 16, "num_inference_steps": 1_000_000}
ENDLESS_FLAGS = ("--max-steps", 1_000_000, "--timeout-ms", 2**31 - 1)
# Random texts of this length nearly always have a byte that is no character.
INTERLEAVED = {
    **EDIT,
    "modality": "interleaved",
    "draw_marker": "\ufffd",
    "max_tokens": 12,
    "temperature": 50.0,
}
LONG_CHAT = {**CHAT, "max_tokens": 4096}  # fills the context, which takes many seconds

_THINK = {**PICTURE, "think": True, "max_tokens": 10, "ignore_eos": True, "cfg_img_scale": 1.5}
_SAMPLED = {"temperature": 0.9, "top_p": 0.95}


def transfer_modes(trigger):
    return {
        f"{criteria}_{'stop' if stop else 'continue'}": {
            **_THINK,
            "kv_transfer_criteria": criteria,
            "kv_transfer_token": trigger,
            "stop_after_transfer": stop,
        }
        for criteria in ("prefill_finished", "special_token")
        for stop in (True, False)
    }


def early_trigger(generate):
    """A token that the model's greedy thought reaches, with more to come after it."""
    pieces = []
    generate(**_THINK, on_update=lambda update: pieces.append(update.text))
    for piece in pieces[: len(pieces) // 2 + 2]:
        plain = piece.lstrip("\ufffd")  # bytes that were no character come out with the next token
        if plain.isascii() and plain.isalnum() and plain:
            return plain
    raise AssertionError(f"no plain token early in {pieces}")


def mixed(trigger):
    """Every mode, in several sizes."""
    edit = {**EDIT, "text_input": LONG_PROMPT[:90]}
    return {
        "picture": PICTURE,
        "wide_picture": {**PICTURE, "width": 64, "height": 32, "negative_prompt": "blurry", "seed": 3},
        "long_prompt": {**PICTURE, "text_input": LONG_PROMPT, "width": 32, "height": 48},
        "edit": edit,
        "edit_resized": {**edit, "images": [WIDE], "width": 16, "height": 32},
        "edit_of_two": {**edit, "images": [WIDE, RED], "width": 32, "height": 32},
        "edit_masked": {**edit, "images": [WIDE], "mask": CORNER, "width": 50, "height": 25},
        "edit_think": {**EDIT, **_THINK, **_SAMPLED, "images": [WIDE]},
        "edit_benchmark": {**edit, **_SAMPLED, "images": [WIDE], "recipe": "benchmark"}
        | {"think": True, "max_tokens": 10},
        "sampled_beside": {**_THINK, **_SAMPLED, "kv_transfer_criteria": "prefill_finished"}
        | {"stop_after_transfer": False},
        "interleaved": {**INTERLEAVED, "width": 32, "height": 32},
        "chat": CHAT,
        "sampled_chat": {**CHAT, **_SAMPLED, "seed": 4, "max_tokens": 20},
        "penalised_chat": {**CHAT, **_SAMPLED, "seed": 6, "max_tokens": 20, "min_p": 0.05, "logprobs": True}
        | {"frequency_penalty": 0.5, "repetition_penalty": 1.5, "logit_bias": '{"40": 3}'},
        "constrained_chat": {**CHAT, **_SAMPLED, "seed": 7, "max_tokens": 20, "ignore_eos": False}
        | {"structured_outputs": '{"regex": "[a-z]{9}-[0-9]{5}"}'},
        "long_chat": {**CHAT, "text_input": LONG_PROMPT},
        "question": {**CHAT, "images": [RED]},
        "question_think": {**CHAT, **_SAMPLED, "seed": 5, "images": [WIDE], "think": True},
        **transfer_modes(trigger),
    }
