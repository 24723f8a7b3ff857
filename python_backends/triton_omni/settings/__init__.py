"""A server's settings. They are its flags, its config file's keys and its `config.pbtxt` parameters."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal, TypeVar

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

from triton_omni.api.errors import SetupError
from triton_omni.api.names import DEFAULT_NAME, checked_name
from triton_omni.api.validation import explain, without_unset
from triton_omni.settings import spellings
from triton_omni.settings.spellings import OFF, aliases

_Item = TypeVar("_Item")
_Self = TypeVar("_Self", bound="Settings")


def _absolute(path: str) -> str:
    """The server that reads a rendered repository may start in another folder."""
    return str(Path(path).expanduser().absolute())


def _host_and_port(address: str) -> str:
    match = re.fullmatch(r"(?:grpc://)?((?:[\w.-]+|\[[0-9a-f:.]+\]):(\d{1,5}))", address, re.I | re.A)
    if not match or not 1 <= int(match[2]) <= 65535:
        raise ValueError("must be HOST:PORT")
    return match[1]


def _as_large_as_a_device(size: int) -> int:
    """Refuse a number whose unit was forgotten, such as a card's 24 (GB) or nvidia-smi's 24564 (MiB)."""
    if size < 10**6:
        raise ValueError(f"must have its unit, as in 24GB or 24564MiB, and not be {size:d} bytes")
    return size


def _as_pairs(value: object) -> object:
    return [f"{name}={path}" for name, path in value.items()] if isinstance(value, Mapping) else value


def _split_at_commas(value: object) -> object:
    items: list[object] = []
    for item in value if isinstance(value, list | tuple) else [value]:
        items += [part.strip() for part in item.split(",")] if isinstance(item, str) else [item]
    return items


def _once_each(items: tuple[_Item, ...]) -> tuple[_Item, ...]:
    return tuple(dict.fromkeys(items))


def _fits_a_header(key: object, field: ValidationInfo) -> object:
    # This raises a SetupError, because the message for a ValueError would show the key.
    key, names = spellings.text(key), f"{field.field_name} or TRITON_OMNI_{str(field.field_name).upper()}"
    if isinstance(key, bool):
        raise SetupError(f"{names} is a key, not a switch; to go without one, leave it out")
    if key is not None and not (isinstance(key, str) and re.fullmatch(r"[!-~]+", key)):
        raise SetupError(f"{names} must be ASCII text, not empty and without spaces")
    return key


_WHOLE, _SIZE = BeforeValidator(spellings.whole_number), BeforeValidator(spellings.byte_size)
_SECONDS, _TEXT = BeforeValidator(spellings.seconds), BeforeValidator(spellings.text)
_AUTO = aliases({None: "auto default"})
_DTYPES = aliases({"bfloat16": "bf16 auto", "float32": "fp32 f32 float"})
_QUANTIZATIONS = aliases({None: OFF, "int8": "i8 qint8", "fp8": "f8 float8 e4m3 fp8_e4m3 float8_e4m3fn"})
_KERNELS = aliases({"auto": "", "fused": "", "plain": "eager"})
_ENGINES = aliases({"auto": "", "pytorch": "torch", "trtllm": "trt_llm tensorrt_llm tensorrtllm"})
_Store = Annotated[Literal["shm", "mooncake"], aliases({"shm": "shared_memory", "mooncake": ""})]
_Text = Annotated[str, _TEXT]
_Path = Annotated[str, Field(min_length=1), AfterValidator(_absolute), _TEXT]
_Device = Annotated[str, BeforeValidator(spellings.device)]
_Count = Annotated[int, Field(ge=1), _WHOLE]
_Milliseconds = Annotated[int, Field(ge=1, le=2**31 - 1), BeforeValidator(spellings.milliseconds)]
_Bytes = Annotated[ByteSize, Field(ge=1), _SIZE]
_DeviceBytes = Annotated[_Bytes, AfterValidator(_as_large_as_a_device)]
_Port = Annotated[int, Field(ge=1, le=65535), _WHOLE]
_Host = Annotated[str, Field(min_length=1), AfterValidator(spellings.host)]
_Address = Annotated[str, AfterValidator(_host_and_port)]
_ImageHost = Annotated[str, AfterValidator(spellings.image_host)]
_Key = Annotated[SecretStr | None, BeforeValidator(_fits_a_header)]
LIST, _DISTINCT = BeforeValidator(_split_at_commas), AfterValidator(_once_each)

# A setting may carry one of these marks. Commands that start a private server take the COMPUTE settings as
# flags. LAUNCHER and OPENAI settings are not passed to Triton's models.
COMPUTE, LAUNCHER, OPENAI = "compute", "launcher", "openai"

Stage = Literal["coordinator", "ar", "dit"]
_Stage = Annotated[Stage, aliases({"coordinator": "", "ar": "", "dit": ""})]

API_KEY_VARIABLE = "TRITON_OMNI_API_KEY"
AR_ENGINE_VARIABLE = "TRITON_OMNI_AR_ENGINE"
CLUSTER_KEY_VARIABLE = "TRITON_OMNI_CLUSTER_KEY"


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    model: Annotated[_Text | None, COMPUTE] = Field(
        None, description="A folder or a Hugging Face id. Default: the bundled demo."
    )
    revision: Annotated[_Text | None, COMPUTE] = Field(
        None, description="The branch, tag or commit of a Hugging Face id."
    )
    base_model: Annotated[_Text | None, COMPUTE] = Field(
        None, description="A folder or a Hugging Face id that supplies whatever --model lacks."
    )
    merge_lora: Annotated[tuple[_Text, ...], LIST, COMPUTE] = Field(
        (), description="An adapter to merge into the weights as they load. Repeats."
    )
    lora: Annotated[tuple[_Text, ...], LIST, BeforeValidator(_as_pairs)] = Field(
        (), description="NAME=PATH of an adapter that requests may pick. Repeats."
    )
    max_adapter_bytes: Annotated[_Bytes | None, aliases({None: f"{OFF} 0"})] = Field(
        None, description="Let callers upload adapters, of this size in all, such as 1GB. Default: off."
    )
    name: Annotated[_Text, AfterValidator(checked_name), COMPUTE] = Field(
        DEFAULT_NAME, description="Triton's models are NAME, NAME_stream and so on."
    )
    host: Annotated[_Host, LAUNCHER] = Field(
        "127.0.0.1", description="The address to listen on. With an API key, it opens only --openai-port."
    )
    triton_host: Annotated[_Host | None, LAUNCHER] = Field(
        None, description="The address of Triton's own ports. Default: --host, or loopback with an API key."
    )
    http_port: Annotated[_Port, LAUNCHER] = Field(8000, description="Triton's HTTP port.")
    grpc_port: Annotated[_Port, LAUNCHER] = Field(8001, description="Triton's gRPC port.")
    metrics_port: Annotated[_Port, LAUNCHER] = Field(8002, description="The Prometheus port.")
    openai_port: Annotated[_Port | None, aliases({None: OFF}), OPENAI] = Field(
        None, description="The port of the OpenAI routes and the playground. Default: off."
    )
    api_key: Annotated[_Key, OPENAI] = Field(
        None, exclude=True, description=f"The key that --openai-port requires. Default: ${API_KEY_VARIABLE}."
    )
    ssl_certfile: Annotated[_Path | None, OPENAI] = Field(
        None, description="A certificate and its chain, in PEM. With it, --openai-port speaks HTTPS."
    )
    ssl_keyfile: Annotated[_Path | None, OPENAI] = Field(
        None, description="The certificate's private key, unless --ssl-certfile holds it."
    )
    body_budget_bytes: Annotated[_Bytes | None, _AUTO, OPENAI] = Field(
        None,
        description="The memory for all request bodies on --openai-port. Default: twice the largest body.",
    )
    read_timeout_s: Annotated[float, Field(gt=0, allow_inf_nan=False), _SECONDS] = Field(
        30, description="How long a request to --openai-port may stall, and a picture's URL may take."
    )
    served_model_name: Annotated[tuple[_Text, ...], LIST, _DISTINCT, OPENAI] = Field(
        (), description="Another id for the model on --openai-port. Repeats."
    )
    allowed_origin: Annotated[tuple[_Text, ...], LIST, _DISTINCT, OPENAI] = Field(
        (), description="A web page's origin that may call --openai-port. Repeats."
    )
    device: Annotated[_Device | None, _AUTO, COMPUTE] = Field(
        None, description="cpu, cuda or cuda:N. Default: a GPU if there is one."
    )
    ar_device: Annotated[_Device | None, _AUTO] = Field(
        None, description="The AR stage's device, if not --device."
    )
    dit_device: Annotated[tuple[_Device, ...], LIST] = Field(
        (), description="The DiT stage's device, if not --device. Repeats, for one replica each."
    )
    dit_parallel: _Count = Field(
        1, description="How many of the --dit-device values form one replica and split each picture."
    )
    dtype: Annotated[Literal["bfloat16", "float32"], _DTYPES, COMPUTE] = Field(
        "bfloat16", description="The precision of weights and KV."
    )
    quantize: Annotated[Literal["int8", "fp8"] | None, _QUANTIZATIONS, COMPUTE] = Field(
        None, description="Keep the transformer's projections in 8 bits. Default: off."
    )
    device_memory: Annotated[_DeviceBytes | None, _AUTO, COMPUTE] = Field(
        None, description="The memory to use on each device, such as 24GB. Default: what is free."
    )
    share_weights: Annotated[bool | None, _AUTO, COMPUTE] = Field(
        None,
        description="Stages on one device share weights and KV. Default: on one GPU, or if memory is short.",
    )
    offload: Annotated[bool | None, _AUTO, COMPUTE] = Field(
        None, description="Stream the image expert from host memory. Default: if memory is short."
    )
    kernels: Annotated[Literal["auto", "fused", "plain"], _KERNELS, COMPUTE] = Field(
        "auto", description="The kernels for norms, RoPE and SwiGLU. auto fuses them on a GPU only."
    )
    cuda_graphs: Annotated[bool, COMPUTE] = Field(
        True, description="On a GPU, replay decoding and denoising steps as CUDA graphs."
    )
    ar_engine: Annotated[Literal["pytorch", "trtllm", "auto"], _ENGINES] = Field(
        "pytorch", description="The engine of the AR stage. auto takes trtllm where that works."
    )
    tensorrt_plans: _Path | None = Field(
        None,
        description="A folder of TensorRT plans for the VAE and ViT. Default: a checkout's engines/plans.",
    )
    self_check: bool = Field(True, description="At start, compare the AR engine with the DiT stage.")
    async_scheduling: bool = Field(True, description="Launch an AR step before the last one has ended.")
    max_batch_tokens: _Count = Field(2048, description="The most tokens in one AR step.")
    kv_cache_tokens: Annotated[_Count | None, _AUTO] = Field(
        None, description="The size of the AR stage's KV cache. Default: twice the context."
    )
    kv_store: Annotated[tuple[_Store, ...], LIST, _DISTINCT] = Field(
        (),
        description="What carries KV between stages. Repeats. Default: mooncake if it has a master, or shm.",
    )
    kv_store_bytes: Annotated[_Bytes | None, _AUTO] = Field(
        None, description="The KV store's size, such as 8GiB. Default: half of /dev/shm's free space."
    )
    span_cache_bytes: Annotated[
        Annotated[ByteSize, Field(ge=0), _SIZE] | None, aliases({0: OFF, None: "auto default"})
    ] = Field(
        None, description="How much of the KV store caches spans for later requests; 0 is off. Default: half."
    )
    max_requests: _Count = Field(64, description="The most requests that may run or wait at once.")
    max_image_requests: _Count = Field(32, description="The most picture requests that may run or wait.")
    timeout_ms: _Milliseconds = Field(600_000, description="A request's default deadline.")
    drain_timeout_s: Annotated[float, Field(ge=0, allow_inf_nan=False), _SECONDS, LAUNCHER] = Field(
        60, description="How long admitted requests may run after SIGTERM."
    )
    max_images: _Count = Field(8, description="The most source images in one request.")
    max_image_bytes: _Bytes = Field(ByteSize(32 << 20), description="The largest image file.")
    max_image_pixels: _Count = Field(210_000_000, description="The most pixels in one source image.")
    allowed_image_host: Annotated[tuple[_ImageHost, ...], LIST, _DISTINCT, COMPUTE] = Field(
        (), description="HOST or HOST:PORT from which pictures' URLs may be fetched. Repeats. Default: none."
    )
    max_text_bytes: _Bytes = Field(ByteSize(1 << 20), description="The largest text input.")
    max_steps: _Count = Field(1000, description="The largest num_inference_steps.")
    stages: Annotated[tuple[_Stage, ...], LIST, _DISTINCT] = Field(
        (), description="The stages that this host runs. Repeats. Default: all that no URL points to."
    )
    ar_url: _Address | None = Field(None, description="HOST:PORT, the gRPC port of a `--stages ar` server.")
    dit_url: Annotated[tuple[_Address, ...], LIST, _DISTINCT] = Field(
        (), description="HOST:PORT of `--stages dit` servers. Each address of HOST is a replica. Repeats."
    )
    cluster_key: _Key = Field(
        None, exclude=True, description=f"The secret that hosts share. Default: ${CLUSTER_KEY_VARIABLE}."
    )
    mooncake_master: _Address | None = Field(None, description="HOST:PORT of Mooncake's master.")
    mooncake_host: _Host | None = Field(
        None,
        description="This host's address for Mooncake's peers. Default: the one that reaches the master.",
    )
    mooncake_protocol: Annotated[Literal["tcp", "rdma"], aliases({"tcp": "", "rdma": ""})] = Field(
        "tcp", description="Mooncake's transport."
    )
    mooncake_devices: str = Field("", description="RDMA devices, as in mlx5_0,mlx5_1. Default: all.")

    @classmethod
    def parse(cls: type[_Self], values: Mapping[str, object]) -> _Self:
        try:
            return cls.model_validate(without_unset(values, cls))
        except ValidationError as error:
            raise SetupError(explain(error, cls, "setting")) from None

    @model_validator(mode="before")
    @classmethod
    def _choose_store(cls, values: dict[str, object]) -> dict[str, object]:
        default = "mooncake" if values.get("mooncake_master") else "shm"
        return {**values, "kv_store": values.get("kv_store") or default}

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> "Settings":
        if contradiction := self._unusable_group() or self._misplaced_stage() or self._unusable_store():
            raise SetupError(contradiction)
        return self

    def _unusable_group(self) -> str | None:
        if (ranks := self.dit_parallel) == 1:
            return None
        if not self.dit_device or len(self.dit_device) % ranks:
            wanted = f"give --dit-device {ranks} times for each replica"
            return f"dit_parallel is {ranks}, but dit_device has {len(self.dit_device)}; {wanted}"
        for group in map(self.dit_group, range(len(self.dit_devices))):
            gpus = [int(name.partition(":")[2] or 0) for name in group if name and name != "cpu"]
            if gpus and len(set(gpus)) < ranks:
                given = ", ".join(map(str, group))
                return f"dit_parallel needs {ranks} different GPUs, or only cpu, but a replica has {given}"
        return None

    def _misplaced_stage(self) -> str | None:
        if self.runs("ar") and self.ar_url:
            return "stages has ar, but ar_url places the one AR stage elsewhere; drop either"
        if self.ar_device and not self.runs("ar"):
            return "ar_device is set, but this host does not run the AR stage"
        if self.dit_device and not self.runs("dit"):
            return "dit_device is set, but this host does not run the DiT stage; add dit to --stages"
        if not self.runs("coordinator"):
            if len(self.dit_devices) > 1:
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
        """Whether this host runs `stage`. A stage's URL implies the coordinator, which alone uses it."""
        if stage == "coordinator":
            return not self.stages or stage in self.stages or bool(self.ar_url or self.dit_url)
        if self.stages:
            return stage in self.stages
        return not self.ar_url if stage == "ar" else bool(self.dit_device) or not self.dit_url

    @property
    def spans_hosts(self) -> bool:
        """Whether some stage runs on another server."""
        return bool(self.ar_url or self.dit_url) or not self.runs("coordinator")

    @property
    def dit_devices(self) -> tuple[str | None, ...]:
        """The device of each DiT replica on this host, or of its rank 0. None means the default device."""
        return self.dit_ranks[:: self.dit_parallel]

    @property
    def dit_ranks(self) -> tuple[str | None, ...]:
        """The device of every rank, replica after replica."""
        return (self.dit_device or (self.device,)) if self.runs("dit") else ()

    def dit_group(self, replica: int) -> tuple[str | None, ...]:
        return self.dit_ranks[replica * self.dit_parallel :][: self.dit_parallel]

    @property
    def precision(self) -> str:
        """Stages may exchange KV only if they agree on this."""
        return f"{self.dtype}+{self.quantize}" if self.quantize else self.dtype

    @property
    def value_bytes(self) -> int:
        """The size of one element of the KV cache."""
        return 4 if self.dtype == "float32" else 2

    def pool_tokens(self, context: int) -> int:
        return self.kv_cache_tokens or 2 * context


def marked(*marks: str) -> list[str]:
    return [name for name, field in Settings.model_fields.items() if any(m in field.metadata for m in marks)]


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


parse_settings = Settings.parse
