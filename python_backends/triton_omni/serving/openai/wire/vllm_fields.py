"""What the clients of vLLM and vLLM-Omni send, on any route."""

import json

from pydantic import TypeAdapter, ValidationError

from triton_omni.api.errors import quote
from triton_omni.serving.openai.wire.errors import invalid, unknown, unsupported
from triton_omni.serving.openai.wire.fields import Fields, Unsupported

# ComfyUI's node sends these with other models' defaults, and vLLM-Omni's BAGEL does not read them either.
_HINTS = ("guidance_scale", "true_cfg_scale", "vae_use_slicing", "vae_use_tiling")
# vLLM's own fields are accepted only with its defaults. Those that have none are unknown here.
_DEFAULTS = {
    **dict.fromkeys(("add_special_tokens", "echo", "include_stop_str_in_output", "use_beam_search"), False),
    **dict.fromkeys(("return_token_ids", "return_tokens_as_token_ids"), False),
    **dict.fromkeys(("include_reasoning", "spaces_between_special_tokens"), True),
    "bad_words": [],
    "length_penalty": 1,
    "min_tokens": 0,
    "stop_token_ids": [],
}
_UNSUPPORTED: Unsupported = {
    **{name: ((value,), f"it can only be {json.dumps(value)}") for name, value in _DEFAULTS.items()},
    "mask_image": ((), "send mask, a picture that is transparent, not white, where it may change"),
    "mm_processor_kwargs": (
        ({}, {"use_audio_in_video": False}),
        "give width and height as keys of their own",
    ),
    "sampling_params_list": ((), "give each setting as a key of its own"),
}
_TEXT_TEMPERATURE = 0.3
_BOOLEAN = TypeAdapter(bool)

# Of each key of an object, the input that it gives. None is ignored.
_Keys = dict[str, str | None]
_TEMPLATE_KEYS: _Keys = {"enable_thinking": "think", "thinking": "think"}
_LORA_KEYS: _Keys = {
    **dict.fromkeys(("name", "lora_name", "adapter"), "lora"),
    **dict.fromkeys(("scale", "lora_scale"), "lora_scale"),
    **dict.fromkeys(("path", "local_path", "lora_path", "lora_local_path", "int_id", "lora_int_id")),
}


def take_vllm_fields(fields: Fields) -> None:
    fields.ignore(*_HINTS)
    fields.refuse(_UNSUPPORTED)
    fields.rename("num_outputs_per_prompt", "n")
    fields.rename("max_think_tokens", "max_tokens")
    _take_sampling(fields)
    _take_object(fields, "chat_template_kwargs", fields.take("chat_template_kwargs", {}), _TEMPLATE_KEYS)
    _take_lora(fields)
    _take_structured_outputs(fields)


def _take_sampling(fields: Fields) -> None:
    given = fields.take("do_sample")
    try:
        samples = given is not None and _BOOLEAN.validate_python(given)
    except ValidationError:
        raise invalid("do_sample", f"do_sample is {quote(given)}: must be true or false") from None
    if samples:
        fields.rename("text_temperature", "temperature")
        fields.rename("temperature", "temperature")
        if not fields.is_set("temperature"):
            fields.set("temperature", _TEXT_TEMPERATURE, "do_sample")
    else:
        fields.ignore("text_temperature")
        fields.set("temperature", None if given is None else 0, "do_sample")


def _take_lora(fields: Fields) -> None:
    """An adapter is picked by its name alone: no request makes the server open a path."""
    lora = fields.take("lora", {})
    if isinstance(lora, str) and not lora.lstrip().startswith("{"):
        fields.set("lora", lora, "lora")
        return
    if isinstance(lora, dict):  # a blank name beside a path must not pass for "no adapter"
        lora = {key: value for key, value in lora.items() if value not in ("", None)}
    _take_object(fields, "lora", lora, _LORA_KEYS)
    if lora and not fields.is_set("lora"):
        raise invalid("lora", "lora needs a name from /v1/models: the server opens no path for a request")


def _take_structured_outputs(fields: Fields) -> None:
    if isinstance(given := fields.take("structured_outputs"), dict):
        given = {key: value for key, value in given.items() if value is not None and value is not False}
        for key in given.keys() - {"json", "json_object", "regex", "choice"}:
            name = (
                f"structured_outputs.{key}" if key.isidentifier() and len(key) < 60 else "structured_outputs"
            )
            raise unsupported(name, "give only json, regex or choice")
    fields.set("structured_outputs", given, "structured_outputs")


def _take_object(fields: Fields, name: str, given: object, keys: _Keys) -> None:
    if not isinstance(given, dict):
        raise invalid(name, f"{name} is {quote(given)}: must be a JSON object")
    for key, value in given.items():
        if key not in keys:
            raise unknown(key, keys, f"key of {name}", name)
        if target := keys[key]:
            fields.set(target, value, f"{name}.{key}")
        else:
            fields.ignored.add(f"{name}.{key}")
