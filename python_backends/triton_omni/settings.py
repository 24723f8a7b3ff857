"""A server's settings. They are its flags, its config file's keys and its `config.pbtxt` parameters."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
)

from triton_omni.errors import SetupError, quote
from triton_omni.validation import explain, without_unset


def _known_device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", name):
        raise ValueError("must be cpu, cuda or cuda:N")
    return name


def _absolute(folder: str) -> str:
    """The server that reads a rendered repository may start in another folder."""
    return str(Path(folder).expanduser().absolute())


def _not_yet(value: object) -> None:
    if value not in (None, (), []):
        raise ValueError("this setting is not supported yet")


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):  # YAML reads `on` and `yes` as true, which would pass for 1
        raise ValueError("must be a number")
    return value


def _only_one(value: object) -> object:
    if not isinstance(value, list | tuple):
        return value
    if len(value) > 1:
        raise ValueError("more than one is not supported yet")
    return value[0] if value else None


def _fits_a_header(key: object) -> object:
    if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
        # Not a ValueError, whose explanation would show the key.
        raise SetupError(f"api_key or {API_KEY_VARIABLE} must be ASCII text, not empty and without spaces")
    return key


_NUMBER = BeforeValidator(_not_a_switch)
_Device = Annotated[str, AfterValidator(_known_device)]
_Count = Annotated[int, Field(ge=1), _NUMBER]
_Bytes = Annotated[ByteSize, Field(ge=1), _NUMBER]
_Port = Annotated[int, Field(ge=1, le=65535), _NUMBER]
_Unsupported = Annotated[None, BeforeValidator(_not_yet)]

API_KEY_VARIABLE = "TRITON_OMNI_API_KEY"
OPENAI_SETTINGS = ("openai_port", "api_key")
UNSUPPORTED = ("stages", "ar_url", "dit_url")
REPEATABLE = ("dit_device", "kv_store", "dit_url")


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str | None = Field(None, description="A folder or a Hugging Face id. Default: the bundled demo.")
    revision: str | None = Field(None, description="The branch, tag or commit of a Hugging Face id.")
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    http_port: _Port = Field(8000, description="Triton's HTTP port.")
    grpc_port: _Port = Field(8001, description="Triton's gRPC port.")
    metrics_port: _Port = Field(8002, description="The Prometheus port.")
    openai_port: _Port | None = Field(
        None, description="For OpenAI's routes and the playground. Default: off."
    )
    api_key: Annotated[SecretStr | None, BeforeValidator(_fits_a_header)] = Field(
        None, exclude=True, description=f"Protects --openai-port, and no other. Default: ${API_KEY_VARIABLE}."
    )
    device: _Device | None = Field(None, description="cpu, cuda or cuda:N. Default: a GPU if there is one.")
    ar_device: _Device | None = Field(None, description="The AR stage's device, if not --device.")
    dit_device: Annotated[_Device | None, BeforeValidator(_only_one)] = Field(
        None, description="The DiT stage's device, if not --device."
    )
    dtype: Literal["bfloat16", "float32"] = Field("bfloat16", description="The precision of weights and KV.")
    quantize: Literal["int8", "fp8"] | None = Field(
        None, description="Keep the transformer's projections in 8 bits. Default: off."
    )
    ar_engine: Literal["pytorch", "trtllm"] = Field("pytorch", description="What runs the AR stage.")
    tensorrt_plans: Annotated[str, Field(min_length=1), AfterValidator(_absolute)] | None = Field(
        None, description="A folder of plans for the VAE and the ViT. Default: a checkout's engines/plans."
    )
    self_check: bool = Field(True, description="At start, compare the AR engine with the DiT stage.")
    async_scheduling: bool = Field(True, description="Launch an AR step before the last one has ended.")
    max_batch_tokens: _Count = Field(2048, description="Tokens in one AR step.")
    kv_cache_tokens: _Count | None = Field(None, description="The AR pool. Default: twice the context.")
    kv_store: Annotated[Literal["shm"], BeforeValidator(_only_one)] = Field(
        "shm", description="Where KV passes between the stages."
    )
    kv_store_bytes: _Bytes | None = Field(None, description="Such as 8GiB. Default: half of /dev/shm's room.")
    span_cache_bytes: Annotated[ByteSize, Field(ge=0), _NUMBER] | None = Field(
        None, description="Of the store, for spans that outlive their request; 0 is off. Default: half."
    )
    max_requests: _Count = Field(64, description="Requests admitted at once, running or waiting.")
    max_image_requests: _Count = Field(32, description="How many of those may make a picture.")
    timeout_ms: _Count = Field(600_000, le=2**31 - 1, description="A request's default deadline.")
    drain_timeout_s: Annotated[float, Field(ge=0, allow_inf_nan=False), _NUMBER] = Field(
        60, description="How long admitted requests may run after SIGTERM."
    )
    max_images: _Count = Field(8, description="Source images in one request.")
    max_image_bytes: _Bytes = Field(ByteSize(32 << 20), description="The size of one image file.")
    max_image_pixels: _Count = Field(64_000_000, description="Pixels in one source image.")
    max_text_bytes: _Bytes = Field(ByteSize(1 << 20), description="The size of one text input.")
    max_steps: _Count = Field(1000, description="The largest num_inference_steps.")
    stages: _Unsupported = None
    ar_url: _Unsupported = None
    dit_url: _Unsupported = None

    @field_validator("kv_store", mode="before")
    @classmethod
    def _planned_choice(cls, value: object) -> object:
        if _only_one(value) == "mooncake":
            raise ValueError("this choice is not supported yet")
        return value

    @property
    def precision(self) -> str:
        """Stages may exchange KV only if they agree on this."""
        return f"{self.dtype}+{self.quantize}" if self.quantize else self.dtype

    def pool_tokens(self, context: int) -> int:
        return self.kv_cache_tokens or 2 * context


def parse_settings(values: Mapping[str, object]) -> Settings:
    try:
        return Settings.model_validate(without_unset(values, Settings))
    except ValidationError as error:
        raise SetupError(explain(error, Settings, "setting")) from None


def read_config_file(path: Path) -> dict[str, object]:
    """Read YAML whose keys are the flags' names, with dashes or underscores."""
    try:
        content = path.read_bytes()  # from bytes, PyYAML copes with a BOM and UTF-16
        document, values = yaml.compose(content, yaml.SafeLoader), yaml.safe_load(content)
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError) as error:
        if _may_hold_a_key(content):  # the parser's message quotes the file
            mark = getattr(error, "problem_mark", None)
            place = f" near line {mark.line + 1}" if mark else ""
            raise SetupError(f"{path} is not valid YAML{place}") from None
        raise SetupError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if document is None or values is None:
        return {}
    if not isinstance(values, dict):
        found = "" if _may_hold_a_key(content) else f", not {quote(values)}"
        raise SetupError(f"{path} must hold lines of `key: value`{found}")

    names = [_setting_name(key.value) for key, _ in document.value]
    if repeated := [name for name in names if names.count(name) > 1]:  # YAML would keep the last, silently
        raise SetupError(f"{path} sets {quote(repeated[0])} more than once")
    return {_setting_name(key): value for key, value in values.items()}


def _may_hold_a_key(content: bytes) -> bool:
    return re.search(rb"(?i)api.?key", content.replace(b"\0", b"")) is not None  # UTF-16 too


def _setting_name(key: object) -> str:
    return str(key).replace("-", "_")
