"""The fields that OpenAI's routes have in common, turned into Triton's inputs."""

import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from triton_omni import intake
from triton_omni.errors import RequestError, quote
from triton_omni.request import Request
from triton_omni.serving.openai.errors import ApiError, invalid, translate, unsupported
from triton_omni.settings import Settings
from triton_omni.validation import unknown_name

MODEL_ID = "bagel"

_MOST_RESULTS = 10
HARMLESS = (
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
)

# For each field that cannot be honoured: the values that ask for nothing, and what to do about the others.
Unsupported = Mapping[str, tuple[tuple[object, ...], str]]

_FROM_VLLM_OMNI: Unsupported = {
    "guidance_scale": ((), "use cfg_text_scale"),
    "true_cfg_scale": ((), "use cfg_text_scale"),
    "lora": ((), "this server loads no adapters"),
    "num_outputs_per_prompt": ((1,), "use n"),
    "repetition_penalty": ((1,), "sampling has temperature and top_p only"),
    "top_k": ((-1, 0), "sampling has temperature and top_p only; the default is greedy"),
    "sampling_params_list": ((), "give each setting as a key of its own"),
}


@dataclass(frozen=True)
class Call:
    """`count` requests to `bagel_stream`, which differ only in their seeds."""

    id: str
    request: Request
    sources: list[bytes]
    first_seed: int
    count: int
    names: Mapping[str, str]  # what the client called Triton's inputs


class Fields:
    """A route takes the fields that are its own, and `finish` deals with all that are left."""

    def __init__(self, given: dict[str, Any], refused: Unsupported) -> None:
        self._given = {name: value for name, value in _flattened(given).items() if name not in HARMLESS}
        self._known = ["images", *Request.model_fields]
        self._inputs: dict[str, Any] = {}
        self._names: dict[str, str] = {}
        self.sources: list[bytes] = []
        check_model(self.take("model", MODEL_ID))
        for name, (neutral, advice) in {**_FROM_VLLM_OMNI, **refused}.items():
            if name in self._given:
                value = self._given.pop(name)
                if not any(value in (allowed, str(allowed).lower()) for allowed in neutral):  # forms are text
                    raise unsupported(name, advice)

    def take(self, name: str, default: Any = None) -> Any:
        self._known.append(name)
        return self._given.pop(name, default)

    def set(self, name: str, value: object, field: str) -> None:
        """Give Triton's input `name` the value that follows from the client's `field`."""
        if value is None:
            return
        if name in self._inputs and str(self._inputs[name]) != str(value):
            other = f"{self._names[name]}, which gives {quote(self._inputs[name])}"
            raise invalid(field, f"{field} is {quote(value)}: it contradicts {other}")
        self._inputs[name] = value
        self._names.setdefault(name, field)

    def add_source(self, source: object, field: str) -> None:
        if not isinstance(source, str | bytes):
            raise invalid(field, f"{field} is {quote(source)}: must be a file, base64 or a data: URL")
        self._names[f"images[{len(self.sources)}]"] = field
        self.sources.append(source.encode() if isinstance(source, str) else source)

    def take_sources(self, name: str) -> None:
        given = self.take(name, [])
        for index, source in enumerate(given if isinstance(given, list) else [given]):
            field = f"{name}[{index}]" if isinstance(given, list) else name
            if isinstance(source, dict) and source.get("file_id"):
                raise unsupported(f"{field}.file_id", "this server stores no files; send the picture itself")
            self.add_source(source.get("image_url") if isinstance(source, dict) else source, field)

    def finish(self, settings: Settings) -> Call:
        self.take_sources("images")
        self._take_size()
        count = self.take("n", 1)
        for name, value in self._given.items():
            if name not in Request.model_fields:
                raise ApiError(400, "unknown_parameter", unknown_name(name, self._known, "field"), name[:100])
            self.set(
                name, as_json(value, name) if name == "messages" and isinstance(value, list) else value, name
            )
        self._names.setdefault("text_input", "prompt")
        try:
            request = intake.check(self._inputs, self.sources, settings).request
        except RequestError as error:
            raise translate(error, self._names) from None

        count = _count(count, request, settings)
        seed = secrets.randbits(32) if request.seed is None else request.seed
        if seed + count > 2**63:
            raise invalid("seed", f"seed is {seed}: with n, the last seed must be below 2**63")
        return Call(secrets.token_hex(8), request, self.sources, seed, count, self._names)

    def _take_size(self) -> None:
        if (size := self.take("size", "auto")) == "auto":
            return
        if not isinstance(size, str) or not (sides := re.fullmatch(r"([0-9]{1,9})[xX]([0-9]{1,9})", size)):
            raise invalid("size", f"size is {quote(size)}: must be auto or WIDTHxHEIGHT, such as 512x512")
        self.set("width", int(sides[1]), "size.width")
        self.set("height", int(sides[2]), "size.height")


def check_model(name: object) -> None:
    """vLLM-Omni's clients name the checkpoint's Hugging Face id or its folder."""
    if not isinstance(name, str) or MODEL_ID not in name.lower():
        raise ApiError(404, "model_not_found", f"model is {quote(name)}: this server has {MODEL_ID}", "model")


def as_json(value: object, field: str) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except RecursionError:
        raise invalid(field, f"{field} is nested too deeply") from None


def _flattened(given: dict[str, Any]) -> dict[str, Any]:
    """vLLM-Omni's clients may put the model's settings one level down."""
    flat = dict(given)
    for holder in ("extra_body", "extra_params"):
        if not isinstance(inner := flat.pop(holder, {}), dict):
            raise invalid(holder, f"{holder} is {quote(inner)}: must be a JSON object")
        for name, value in inner.items():
            if value is not None and flat.setdefault(name, value) != value:
                raise invalid(holder, f"{quote(name)} has one value inside {holder} and another outside it")
    return flat


def _count(given: object, request: Request, settings: Settings) -> int:
    """They are admitted together, so more than the server admits at once could never succeed."""
    limits = {"the limit": _MOST_RESULTS, "max_requests": settings.max_requests}
    if request.modality == "image":
        limits["max_image_requests"] = settings.max_image_requests
    name, most = min(limits.items(), key=lambda limit: limit[1])
    if str(given) not in map(str, range(1, most + 1)):
        raise invalid("n", f"n is {quote(given)}: must be a whole number from 1 to {name}, {most}")
    return int(str(given))
