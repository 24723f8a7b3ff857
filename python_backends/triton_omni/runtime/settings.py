"""A server's settings. They are its flags, its config file's keys and its `config.pbtxt` parameters."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, TypeVar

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
    ValidationInfo,
    model_validator,
)

from triton_omni.errors import SetupError, quote
from triton_omni.validation import explain, without_unset

_Item = TypeVar("_Item")


def _known_device(name: str) -> str:
    if not re.fullmatch(r"cpu|cuda(:\d{1,2})?", name):
        raise ValueError("must be cpu, cuda or cuda:N")
    return name


def _absolute(folder: str) -> str:
    """The server that reads a rendered repository may start in another folder."""
    return str(Path(folder).expanduser().absolute())


def _host_and_port(address: str) -> str:
    match = re.fullmatch(r"(?:grpc://)?((?:[\w.-]+|\[[0-9a-f:.]+\]):(\d{1,5}))", address, re.I | re.A)
    if not match or not 1 <= int(match[2]) <= 65535:
        raise ValueError("must be HOST:PORT")
    return match[1]


def _not_a_switch(value: object) -> object:
    if isinstance(value, bool):  # YAML reads `on` and `yes` as true, which would pass for 1
        raise ValueError("must be a number")
    return value


def _split_at_commas(value: object) -> object:
    items: list[object] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        items += [part.strip() for part in item.split(",")] if isinstance(item, str) else [item]
    return items


def _once_each(items: tuple[_Item, ...]) -> tuple[_Item, ...]:
    return tuple(dict.fromkeys(items))


def _fits_a_header(key: object, field: ValidationInfo) -> object:
    if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
        # Not a ValueError, whose explanation would show the key.
        names = f"{field.field_name} or TRITON_OMNI_{str(field.field_name).upper()}"
        raise SetupError(f"{names} must be ASCII text, not empty and without spaces")
    return key


_NUMBER = BeforeValidator(_not_a_switch)
_Device = Annotated[str, AfterValidator(_known_device)]
_Count = Annotated[int, Field(ge=1), _NUMBER]
_Bytes = Annotated[ByteSize, Field(ge=1), _NUMBER]
_Port = Annotated[int, Field(ge=1, le=65535), _NUMBER]
_Address = Annotated[str, AfterValidator(_host_and_port)]
_Key = Annotated[SecretStr | None, BeforeValidator(_fits_a_header)]
_LIST, _DISTINCT = BeforeValidator(_split_at_commas), AfterValidator(_once_each)

Stage = Literal["coordinator", "ar", "dit"]

API_KEY_VARIABLE = "TRITON_OMNI_API_KEY"
CLUSTER_KEY_VARIABLE = "TRITON_OMNI_CLUSTER_KEY"
OPENAI_SETTINGS = ("openai_port", "api_key")
REPEATABLE = ("dit_device", "kv_store", "stages", "dit_url")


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
    api_key: _Key = Field(
        None, exclude=True, description=f"Protects --openai-port, and no other. Default: ${API_KEY_VARIABLE}."
    )
    device: _Device | None = Field(None, description="cpu, cuda or cuda:N. Default: a GPU if there is one.")
    ar_device: _Device | None = Field(None, description="The AR stage's device, if not --device.")
    dit_device: Annotated[tuple[_Device, ...], _LIST] = Field(
        (), description="The DiT stage's device, if not --device. Repeats, for one replica each."
    )
    dtype: Literal["bfloat16", "float32"] = Field("bfloat16", description="The precision of weights and KV.")
    quantize: Literal["int8", "fp8"] | None = Field(
        None, description="Keep the transformer's projections in 8 bits. Default: off."
    )
    kernels: Literal["auto", "fused", "plain"] = Field(
        "auto", description="Between the matrix products: auto is fused on a GPU and plain on a CPU."
    )
    cuda_graphs: bool = Field(True, description="On a GPU, replay decoding steps as CUDA graphs.")
    ar_engine: Literal["pytorch", "trtllm"] = Field("pytorch", description="What runs the AR stage.")
    tensorrt_plans: Annotated[str, Field(min_length=1), AfterValidator(_absolute)] | None = Field(
        None, description="A folder of plans for the VAE and the ViT. Default: a checkout's engines/plans."
    )
    self_check: bool = Field(True, description="At start, compare the AR engine with the DiT stage.")
    async_scheduling: bool = Field(True, description="Launch an AR step before the last one has ended.")
    max_batch_tokens: _Count = Field(2048, description="Tokens in one AR step.")
    kv_cache_tokens: _Count | None = Field(None, description="The AR pool. Default: twice the context.")
    kv_store: Annotated[tuple[Literal["shm", "mooncake"], ...], _LIST, _DISTINCT] = Field(
        (), description="Where KV passes. Repeats. Default: mooncake with --mooncake-master, else shm."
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
    stages: Annotated[tuple[Stage, ...], _LIST, _DISTINCT] = Field(
        (), description="What this host runs. Repeats. Default: all that no URL places elsewhere."
    )
    ar_url: _Address | None = Field(None, description="HOST:PORT, the gRPC port of a `--stages ar` server.")
    dit_url: Annotated[tuple[_Address, ...], _LIST, _DISTINCT] = Field(
        (), description="HOST:PORT of `--stages dit` servers: a replica for each address of HOST. Repeats."
    )
    cluster_key: _Key = Field(
        None, exclude=True, description=f"The secret that hosts share. Default: ${CLUSTER_KEY_VARIABLE}."
    )
    mooncake_master: _Address | None = Field(None, description="HOST:PORT of Mooncake's master.")
    mooncake_host: str | None = Field(
        None,
        min_length=1,
        description="Where Mooncake's peers reach this host. Default: its address on the way to the master.",
    )
    mooncake_protocol: Literal["tcp", "rdma"] = Field("tcp", description="How Mooncake moves bytes.")
    mooncake_devices: str = Field("", description="RDMA devices, as in mlx5_0,mlx5_1. Default: all.")

    @model_validator(mode="before")
    @classmethod
    def _choose_store(cls, values: dict[str, object]) -> dict[str, object]:
        default = "mooncake" if values.get("mooncake_master") else "shm"
        return {**values, "kv_store": values.get("kv_store") or default}

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> "Settings":
        if contradiction := self._misplaced_stage() or self._unusable_store():
            raise SetupError(contradiction)
        return self

    def _misplaced_stage(self) -> str | None:
        if self.runs("ar") and self.ar_url:
            return "stages has ar, but ar_url places the one AR stage elsewhere; drop either"
        if self.ar_device and not self.runs("ar"):
            return "ar_device is set, but this host does not run the AR stage"
        if self.dit_device and not self.runs("dit"):
            return "dit_device is set, but this host does not run the DiT stage; add dit to --stages"
        if not self.runs("coordinator"):
            if len(self.dit_device) > 1:
                return "a stage server is one DiT replica; start one for each dit_device, on ports of its own"
            return "openai_port needs the coordinator, which stages leaves out" if self.openai_port else None
        if not (self.runs("ar") or self.ar_url):
            return "nothing runs the AR stage; add ar to --stages, or give --ar-url"
        if not (self.runs("dit") or self.dit_url):
            return "nothing runs the DiT stage; add dit to --stages, or give --dit-url"
        return None

    def _unusable_store(self) -> str | None:
        if "mooncake" in self.kv_store:
            if not self.mooncake_master:
                return "kv_store has mooncake, which needs --mooncake-master HOST:PORT"
            if self.mooncake_devices and self.mooncake_protocol != "rdma":
                return "mooncake_devices is set, but mooncake_protocol is not rdma"
        elif self.spans_hosts:
            return "shm cannot carry KV between hosts; give --kv-store mooncake --mooncake-master HOST:PORT"
        elif unused := [name for name in ("mooncake_master", "mooncake_host") if getattr(self, name)]:
            return f"{unused[0]} is set, but kv_store is only shm; add --kv-store mooncake"
        return None

    def runs(self, stage: Stage) -> bool:
        """Whether this host does. Only a coordinator has a use for a URL, so a URL implies one."""
        if stage == "coordinator":
            return not self.stages or stage in self.stages or bool(self.ar_url or self.dit_url)
        if self.stages:
            return stage in self.stages
        return not self.ar_url if stage == "ar" else bool(self.dit_device) or not self.dit_url

    @property
    def spans_hosts(self) -> bool:
        """Whether some part of the deployment is another server's."""
        return bool(self.ar_url or self.dit_url) or not self.runs("coordinator")

    @property
    def dit_devices(self) -> tuple[str | None, ...]:
        """The device of each DiT replica on this host. None is the default one."""
        return (self.dit_device or (self.device,)) if self.runs("dit") else ()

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
    return re.search(rb"(?i)(api|cluster).?key", content.replace(b"\0", b"")) is not None  # UTF-16 too


def _setting_name(key: object) -> str:
    return str(key).replace("-", "_")
