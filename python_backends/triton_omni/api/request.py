"""A request's inputs: their names, defaults and allowed values. `images` and `mask` travel beside them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

import numpy as np
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
)

from triton_omni.api import json_inputs
from triton_omni.api.errors import InvalidArgument, quote
from triton_omni.api.validation import explain, without_unset

HEALTH = b"health"  # the `message` that asks a model whether it can serve
DEFAULT_PRIORITY = 3
SMALLEST_OUTPUT_SIDE, LARGEST_OUTPUT_SIDE = 16, 4096
# Requests share cached KV only if these inputs are the same. They change no output, and may be secret.
CACHE_SCOPE = ("cache_salt", "user", "safety_identifier", "prompt_cache_key")

RenormType = Literal["global", "channel", "text_channel"]
Modality = Literal["image", "text", "interleaved"]
RecipeName = Literal["demo", "benchmark"]
ImageFormat = Literal["png", "jpeg", "webp"]


def _as_float32(value: float) -> float:
    # Triton carries float32. Every route rounds the same way, to the shortest decimal that survives it.
    with np.errstate(over="ignore"):
        return float(str(np.float32(value)))


def _such_that(holds: Callable[[Any], bool], otherwise: str) -> AfterValidator:
    def check(value: object) -> object:
        if not holds(value):
            raise ValueError(otherwise)
        return value

    return AfterValidator(check)


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("must be valid UTF-8") from None
    return text


_Text = Annotated[str, AfterValidator(_encodable)]
_Float = Annotated[float, Field(allow_inf_nan=False)]
_ROUNDED = AfterValidator(_as_float32)
_Fraction = Annotated[_Float, Field(ge=0, le=1), _ROUNDED]
_Scale = Annotated[_Float, Field(ge=0, le=1000), _ROUNDED]
_Strength = Annotated[_Float, Field(ge=-100, le=100), _ROUNDED]
_Positive = Annotated[_Scale, _such_that(lambda x: x >= 1e-6, "must be greater than 0 (at least 1e-06)")]
_Interval = Annotated[tuple[_Fraction, _Fraction], _such_that(lambda x: x[0] <= x[1], "must be ascending")]
_ONE_OR_SEVERAL = BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
_Stop = Annotated[str, Field(min_length=1, max_length=256)]
_Stops = Annotated[tuple[_Stop, ...], Field(max_length=64), _ONE_OR_SEVERAL]
_Count = Annotated[int, Field(ge=1, le=2**31 - 1)]
# Other servers' clients write -1 for "not set".
_Seed = Annotated[int, Field(ge=-1, le=2**63 - 1), AfterValidator(lambda x: None if x == -1 else x)]
_TopK = Annotated[int, Field(ge=-1, le=2**31 - 1), AfterValidator(lambda x: max(x, 0))]
_Side = Annotated[int, Field(ge=SMALLEST_OUTPUT_SIDE, le=LARGEST_OUTPUT_SIDE)]
_NoiseLevel = Annotated[_Scale, _such_that(lambda x: x == 0 or x >= 1e-3, "must be 0, or at least 0.001")]
_Update = Annotated[int, Field(ge=0, le=2**31 - 1)]
_Window = Annotated[tuple[_Update, _Update], _such_that(lambda x: x[1] > 0, "must have a count of 1 or more")]
_Penalty = Annotated[_Float, Field(ge=-2, le=2), _ROUNDED]
_Biases = Annotated[_Text, json_inputs.json_text(json_inputs.read_logit_bias)]
_ResponseFormat = Annotated[_Text, json_inputs.json_text(json_inputs.read_response_format)]
_StructuredOutputs = Annotated[_Text, json_inputs.json_text(json_inputs.read_structured_outputs)]
_SAMPLES: TypeAdapter[int] = TypeAdapter(_Count)


class Request(BaseModel):
    """None stands for a default that depends on the other inputs, the model or the server."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    text_input: _Text = Field(description="The prompt, instruction or question.")
    messages: _Text = Field("", description="Earlier turns, as OpenAI chat JSON.")
    answer_prefix: _Text = Field("", description="The start of the answer, which the model continues.")
    modality: Modality = Field("image", description="What to answer with.")
    negative_prompt: _Text = Field("", description="What the picture should be steered away from.")
    think: bool = Field(False, description="Let the model think before it answers or draws.")
    recipe: RecipeName = Field(
        "demo", description="Whether to resize and guide as the authors' demo or benchmarks."
    )
    seed: _Seed | None = Field(None, description="Default, or -1: random.")
    width: _Side | None = Field(None, description="Default: the model's largest, or the source's.")
    height: _Side | None = Field(None, description="Default: the model's largest, or the source's.")
    num_inference_steps: int = Field(
        50, ge=2, le=2**31 - 1, description="Points in time; n points make n - 1 updates."
    )
    timestep_shift: _Positive = Field(3.0, description="Above 1, more steps are spent at high noise.")
    cfg_text_scale: _Scale = Field(4.0, description="Guidance by the prompt; 1 turns all guidance off.")
    cfg_img_scale: _Scale | None = Field(None, description="Guidance by the sources. Default: 1; edits 2.")
    cfg_interval: _Interval | None = Field(
        None, description="The times that are guided, low < t <= high. Default: 0.4 1; edits 0 1."
    )
    cfg_renorm_type: RenormType | None = Field(None, description="Default: global; edits text_channel.")
    cfg_renorm_min: _Fraction = Field(0.0, description="The least factor of renormalising; 1 turns it off.")
    max_tokens: _Count = Field(1024, description="The longest answer or thought.")
    temperature: _Scale = Field(0.0, description="0 is greedy.")
    top_p: _Fraction = Field(1.0, description="Sample from the likeliest tokens that add up to this.")
    top_k: _TopK = Field(0, description="Sample from so many tokens at most; 0 is all.")
    min_p: _Fraction = Field(0.0, description="Drop tokens below this share of the likeliest's probability.")
    frequency_penalty: _Penalty = Field(0.0, description="Taken off a logit for each use of its token.")
    presence_penalty: _Penalty = Field(0.0, description="Taken off a logit once its token has been used.")
    repetition_penalty: _Positive = Field(1.0, description="Above 1, tokens seen so far become less likely.")
    logit_bias: _Biases = Field("", description="A JSON object of what to add to each token id's logit.")
    logprobs: bool = Field(False, description="Also return each token's log-probability.")
    top_logprobs: int = Field(0, ge=0, le=20, description="With logprobs, so many likeliest tokens too.")
    response_format: _ResponseFormat = Field("", description="OpenAI's JSON object that asks for JSON.")
    structured_outputs: _StructuredOutputs = Field(
        "", description="A JSON object with the json schema, regex or choice that the answer must match."
    )
    stop: _Stops = Field((), description="A string that ends a text answer.")
    ignore_eos: bool = Field(False, description="Decode past <|im_end|>.")
    cache_salt: _Text = Field("", description="Requests may share cached KV only under one salt.")
    user: _Text | None = Field(None, description="OpenAI's name for a caller. It scopes the cache too.")
    safety_identifier: _Text | None = Field(None, description="Another such name, with the same effect.")
    prompt_cache_key: _Text | None = Field(None, description="Another such name, with the same effect.")
    kv_transfer_criteria: Literal["prefill_finished", "special_token"] | None = Field(
        None, description="When denoising starts. Default: prefill_finished; with think, special_token."
    )
    kv_transfer_token: _Text = Field("<|im_end|>", description="The token that ends the thought.")
    stop_after_transfer: bool = Field(True, description="Stop decoding once denoising starts.")
    step_cache: _Fraction = Field(
        0.0, description="Forecast some denoising steps: 0 is exact, 1 the fastest."
    )
    noise_level: _NoiseLevel = Field(
        0.0, description="Above 0, updates are noisy, as in Flow-GRPO's rollouts."
    )
    sde_window: _Window | None = Field(
        None, description="The first noisy update, from 0, and how many there are. Default: all."
    )
    lora: _Text = Field("", description="The name of one of the server's adapters.")
    lora_scale: _Strength = Field(1.0, description="How strongly the adapter acts.")
    previews: int = Field(0, ge=0, le=3, description="How often a stream shows the picture as it forms.")
    output_format: ImageFormat = Field("png", description="The picture's file format.")
    output_compression: int = Field(95, ge=0, le=100, description="The quality of a JPEG or WebP picture.")
    timeout_ms: _Count | None = Field(
        None, description="The deadline, queueing included. Default: the server's."
    )
    priority: int = Field(0, ge=0, le=5, description="In the queue of pictures: 1 is first, 5 last, 0 is 3.")
    return_latent: bool = Field(False, description="Also return the final latent.")
    max_pictures: _Count = Field(3, description="The most pictures of an interleaved answer.")
    draw_marker: _Stop = Field("<image_start>", description="In such an answer, the text that asks for one.")

    @property
    def draws(self) -> bool:
        return self.modality != "text"

    @property
    def interleaves(self) -> bool:
        return self.modality == "interleaved"

    @property
    def noisy_updates(self) -> range:
        """The updates that add noise and form the trajectory, counted from 0."""
        first, count = self.sde_window or (0, self.num_inference_steps - 1)
        return range(first, first + count) if self.noise_level and self.draws else range(0)

    @property
    def constraint(self) -> json_inputs.Constraint | None:
        asked = json_inputs.read_response_format(self.response_format)
        return asked or json_inputs.read_structured_outputs(self.structured_outputs)

    @property
    def constraint_name(self) -> str:
        return "response_format" if self.response_format else "structured_outputs"

    @property
    def cache_scope(self) -> tuple[str, ...]:
        """The values that limit who shares cached KV. It is empty if the request gives none."""
        names = tuple(getattr(self, name) or "" for name in CACHE_SCOPE)
        return names if any(map(str.strip, names)) else ()

    def given(self) -> dict[str, object]:
        """The inputs that were set, as JSON values. Empty lists are left out, as Triton refuses them."""
        inputs = self.model_dump(mode="json", exclude_unset=True, exclude_none=True)
        return {name: value for name, value in inputs.items() if value != []}


def parse_request(inputs: Mapping[str, object]) -> Request:
    try:
        request = Request.model_validate(without_unset(inputs, Request))
    except ValidationError as error:
        raise InvalidArgument(explain(error, Request, "input")) from None
    if request.interleaves:
        _check_interleaved(request)
    if request.response_format or request.structured_outputs:
        _check_constrained(request)
    _check_rollout(request)
    skips_thought = request.modality == "image" and request.kv_transfer_criteria == "prefill_finished"
    if request.answer_prefix and request.think and skips_thought:
        raise InvalidArgument("answer_prefix is a thought's start, which prefill_finished would not read")
    if request.top_logprobs and not request.logprobs:
        raise InvalidArgument(f"top_logprobs is {request.top_logprobs}: it needs logprobs to be true")
    return request


def checked_samples(n: object) -> int:
    with suppress(ValidationError):
        if not isinstance(n, bool):
            return _SAMPLES.validate_python(n)
    raise InvalidArgument(f"n is {quote(n)}: must be a whole number, 1 or more")


def modality_label(given: object) -> str:
    """The modality under which a request is counted, even if it is refused."""
    return str(given) if given in get_args(Modality) else "image"


def _check_constrained(request: Request) -> None:
    name = request.constraint_name
    if request.response_format and request.structured_outputs:
        raise InvalidArgument("response_format is given with structured_outputs: give only one of them")
    if request.draws:
        raise InvalidArgument(f"{name} needs modality text: it cannot constrain an answer that draws")
    if request.ignore_eos:
        raise InvalidArgument(f"{name} needs ignore_eos to be off, as nothing can follow a whole match")


def _check_rollout(request: Request) -> None:
    steps = request.num_inference_steps
    if (window := request.sde_window) and sum(window) >= steps:
        raise InvalidArgument(
            f"sde_window is {list(window)}: as [first, count] it ends at update {sum(window) - 1}, "
            f"but with num_inference_steps {steps} the last is {steps - 2}"
        )
    if request.noisy_updates and request.step_cache:
        raise InvalidArgument(
            f"step_cache is {request.step_cache}: must be 0 with noise_level, "
            "as a trainer cannot compute a forecast step again"
        )
    if request.noisy_updates and request.interleaves:
        raise InvalidArgument("noise_level needs modality image, as a trajectory is that of one picture")


def _check_interleaved(request: Request) -> None:
    if request.recipe == "benchmark":
        raise InvalidArgument(
            "recipe must be demo for an interleaved answer, as no benchmark script gives one"
        )
    if request.think:
        raise InvalidArgument(
            "think must be off for an interleaved answer: give the model's own system prompt in messages"
        )
    for name, usual in ("kv_transfer_criteria", "special_token"), ("kv_transfer_token", "<|im_end|>"):
        if (value := getattr(request, name)) not in (None, usual):
            raise InvalidArgument(
                f"{name} is {quote(value)}: must be {usual}, as an interleaved answer draws after whole texts"
            )
