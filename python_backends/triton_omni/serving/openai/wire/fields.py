"""The fields that OpenAI's routes have in common, turned into Triton's inputs."""

import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any

import msgspec

from triton_omni.api.conversation import ImagePart, MaskPart, Part, parse_turns, parts_of
from triton_omni.api.errors import RequestError, quote
from triton_omni.api.request import CACHE_SCOPE, LARGEST_OUTPUT_SIDE, SMALLEST_OUTPUT_SIDE, Request
from triton_omni.api.tensors import INPUTS
from triton_omni.jobs import intake
from triton_omni.serving.openai.wire.errors import invalid, translate, unknown, unsupported
from triton_omni.serving.openai.wire.ignored import Ignored, keys
from triton_omni.serving.openai.wire.models import Model, find_model
from triton_omni.settings import Settings

_MOST_SAMPLES = 10  # as at OpenAI
HARMLESS = ("metadata", "prediction", "prompt_cache_options")  # objects, which a form may spell key by key
PICTURE_HINTS = ("complexity", "input_fidelity", "quality", "style")
_HINTS = (*HARMLESS, *PICTURE_HINTS, "parallel_tool_calls", "prompt_cache_retention", "service_tier", "store")

# For each field that cannot be honoured: the values that ask for nothing, and what to do about the others.
Unsupported = Mapping[str, tuple[tuple[object, ...], str]]
OPAQUE = ("auto", "opaque"), "BAGEL's pictures are opaque"


@dataclass(frozen=True)
class Call:
    """One request to `bagel_stream`, for `count` samples."""

    id: str
    request: Request
    parts: tuple[Part, ...]  # all that comes before the prompt
    count: int
    names: Mapping[str, str]  # what the client called Triton's inputs
    model: Model
    ignored: list[str]
    streams: bool


class Fields:
    """A route takes the fields that are its own, and `finish` deals with all that are left."""

    def __init__(self, given: dict[str, Any], settings: Settings) -> None:
        self._given = flattened(given)
        self.settings = settings
        self._known = [*INPUTS]
        self._inputs: dict[str, Any] = {}
        self.names: dict[str, str] = {}  # what the client called Triton's inputs
        self.conversation: Iterable[Part] = ()  # it is read only as far as the limits allow
        self.sources: list[ImagePart] = []
        self.masks: list[MaskPart] = []
        self.ignored = Ignored()
        self.model = find_model(self.take("model", "bagel"), settings)
        self.set("lora", self.model.lora, "model")
        self.set("recipe", self.model.recipe, "model")
        self.ignore(*_HINTS)

    def take(self, name: str, default: Any = None) -> Any:
        self._known.append(name)
        return self._given.pop(name, default)

    def unpack(self, field: str, given: object) -> None:
        """Make each key of an object a field of its own, named `field.key`."""
        if not isinstance(given, dict):
            raise invalid(field, f"{field} is {quote(given)}: must be a JSON object")
        self._given |= {f"{field}.{key}": value for key, value in given.items() if value is not None}

    def refuse(self, fields: Unsupported) -> None:
        for name, (neutral, advice) in fields.items():
            if name in self._given:
                value = self._given.pop(name)
                if not any(_same(value, allowed) for allowed in neutral):
                    raise unsupported(name, advice)

    def ignore(self, *names: str) -> None:
        """Drop hints that BAGEL has no use for. The answer lists those that were given."""
        for name in names:
            if self._given.pop(name, []) != []:
                self.ignored.add(name)

    def rename(self, field: str, name: str) -> None:
        self.set(name, self.take(field), field)

    def is_set(self, name: str) -> bool:
        return name in self._inputs

    def set(self, name: str, value: object, field: str) -> None:
        """Give Triton's input `name` the value that follows from the client's `field`."""
        if value is None:
            return
        if name in self._inputs and not _same(self._inputs[name], value):
            other = f"{self.names[name]}, which gives {quote(self._inputs[name])}"
            raise invalid(field, f"{field} is {quote(value)}: it contradicts {other}")
        self._inputs[name] = value
        self.names.setdefault(name, field)

    def take_sources(self, name: str) -> None:
        given = self.take(name, [])
        self.ignored.add_unread(name, given, keys("image_url"))
        for index, source in enumerate(given if isinstance(given, list) else [given]):
            field = f"{name}[{index}]" if isinstance(given, list) else name
            self.sources.append(ImagePart(field, picture_file(source, field)))

    def take_mask(self, field: str) -> None:
        if (given := self.take(field)) is None:
            return
        self.ignored.add_unread(field, given, keys("image_url"))
        if self.masks:
            raise invalid(field, f"{field} is given with {self.masks[0].field}: give only one of them")
        self.masks.append(MaskPart(field, picture_file(given, field)))

    def take_size(self, field: str) -> None:
        if (size := self.take(field, "auto")) == "auto":
            return
        if not isinstance(size, str) or not (sides := re.fullmatch(r"([0-9]{1,9})[xX]([0-9]{1,9})", size)):
            raise invalid(field, f"{field} is {quote(size)}: must be auto or WIDTHxHEIGHT, such as 512x512")
        if not all(SMALLEST_OUTPUT_SIDE <= int(side) <= LARGEST_OUTPUT_SIDE for side in sides.groups()):
            allowed = f"{SMALLEST_OUTPUT_SIDE} to {LARGEST_OUTPUT_SIDE}"
            raise invalid(field, f"{field} is {quote(size)}: each side must be from {allowed}")
        self.set("width", int(sides[1]), field)
        self.set("height", int(sides[2]), field)

    def finish(self) -> Call:
        self.take_sources("images")
        self.take_mask("mask")
        self.take_size("size")
        self._take_seed()
        self._take_cache_scope()
        streams = self._take_stream()
        self.rename("n", "n")
        count = self._inputs.pop("n", 1)
        for name, value in self._given.items():
            if name not in Request.model_fields:
                free = [known for known in self._known if self.names.get(known, known) == known]
                raise unknown(name, free, "field", name[:100])
            self.set(name, value, name)
        self.names.setdefault("text_input", "prompt")
        try:
            if isinstance(self._inputs.get("messages"), list):
                self.conversation = parts_of(parse_turns(self._inputs.pop("messages")))
            parts = chain(self.conversation, self.sources, self.masks)
            checked = intake.check(self._inputs, parts, self.settings)
        except RequestError as error:
            raise translate(error, self.names) from None
        request = checked.request
        if request.previews and not streams:
            request = request.model_copy(update={"previews": 0})
            self.ignored.add(self.names["previews"])
        if self.is_set("output_compression") and (request.output_format == "png" or not request.draws):
            self.ignored.add(self.names["output_compression"])

        count = _count(count, self.names.get("n", "n"), request, self.settings)
        if (request.seed or 0) + count > 2**63:
            raise invalid("seed", f"seed is {request.seed}: with n, the last seed must be below 2**63")
        return Call(
            secrets.token_hex(8),
            request,
            checked.parts,
            count,
            self.names,
            self.model,
            sorted(self.ignored.names),
            streams,
        )

    def _take_stream(self) -> bool:
        stream = self.take("stream", False)
        if not isinstance(stream, bool | str) or not (_same(stream, True) or _same(stream, False)):
            raise invalid("stream", f"stream is {quote(stream)}: must be true or false")
        return _same(stream, True)

    def _take_seed(self) -> None:
        """OpenAI's seeds are signed. `Request` reads -1 as random."""
        seed = self.take("seed")
        if isinstance(seed, int | str) and re.fullmatch(r"-[0-9]{1,19}", str(seed)) and int(seed) < -1:
            seed = int(seed) % 2**63
        self.set("seed", seed, "seed")

    def _take_cache_scope(self) -> None:
        """Some clients give a number or a whole record as the user. An empty one names nobody."""
        for name in CACHE_SCOPE:
            if value := self.take(name):
                self.set(name, value if isinstance(value, str) else _as_json(value, name), name)


def picture_file(given: object, field: str) -> bytes:
    if isinstance(given, dict) and given.get("file_id"):
        raise unsupported(f"{field}.file_id", "this server stores no files; send the picture itself")
    file = given.get("image_url") if isinstance(given, dict) else given
    if not isinstance(file, str | bytes):
        raise invalid(field, f"{field} is {quote(file)}: must be a file, base64 or a URL")
    return file.encode() if isinstance(file, str) else file


def _as_json(value: object, field: str) -> str:
    try:
        return msgspec.json.encode(value).decode()
    except RecursionError:
        raise invalid(field, f"{field} is nested too deeply") from None


def _same(one: object, other: object) -> bool:
    """A form's values are text, in which clients write 1 as `1.0` and false as `False` too."""
    text, value = (one, other) if isinstance(one, str) else (other, one)
    if not isinstance(text, str) or not isinstance(value, int | float):
        return one == other
    if isinstance(value, bool):
        return text.lower() == str(value).lower()
    try:
        return float(text) == value
    except ValueError:
        return False


def flattened(given: dict[str, Any]) -> dict[str, Any]:
    """vLLM-Omni's clients may put the model's settings one level down."""
    flat = dict(given)
    for holder in ("extra_body", "extra_params"):
        if not isinstance(inner := flat.pop(holder, {}), dict):
            raise invalid(holder, f"{holder} is {quote(inner)}: must be a JSON object")
        for name, value in inner.items():
            if value is not None and flat.setdefault(name, value) != value:
                raise invalid(holder, f"{quote(name)} has one value inside {holder} and another outside it")
    return flat


def _count(given: object, field: str, request: Request, settings: Settings) -> int:
    """Samples are admitted together, so more than the server admits at once could never succeed."""
    limits = {"the limit": _MOST_SAMPLES, "max_requests": settings.max_requests}
    if request.draws:
        limits["max_image_requests"] = settings.max_image_requests
    name, most = min(limits.items(), key=lambda limit: limit[1])
    if str(given) not in map(str, range(1, most + 1)):
        raise invalid(field, f"{field} is {quote(given)}: must be a whole number from 1 to {name}, {most}")
    return int(str(given))
