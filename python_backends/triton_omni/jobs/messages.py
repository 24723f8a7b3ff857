"""What the parts ask of each other, and what they answer. All of it can cross a process boundary."""

from collections.abc import Callable
from typing import Annotated, Any, Protocol, TypeVar

import numpy as np
from msgspec import Meta, Struct
from PIL import Image

from triton_omni.api import images
from triton_omni.api.errors import ERRORS, Reason, RequestError
from triton_omni.api.request import ImageFormat, RenormType
from triton_omni.api.result import Result
from triton_omni.jobs.ticket import Blob, Prefix, Ticket


class Message(Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


class StageJob(Message, frozen=True, kw_only=True):
    id: str
    request_id: str  # for logs
    timeout_s: float  # a duration, as clocks differ between hosts


class SamplingParams(Struct, frozen=True):
    """The n-th token of an answer always uses draw n of `seed`, however many jobs the answer takes."""

    max_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    first_draw: int = 0
    top_k: int = 0


class TextJob(StageJob, frozen=True, kw_only=True):
    """The one job of every AR engine: load `prefix`, run `ids`, maybe decode, maybe publish.

    What is published is the KV of `ids` and of every decoded token but the last.
    """

    prefix: Prefix
    ids: tuple[int, ...]
    decoding: SamplingParams | None = None
    publish_key: str | None = None


class Noise(Struct, frozen=True):
    """The `count` normals that a request's generator gives after its `earlier` draws."""

    seed: int
    earlier: tuple[int, ...]
    count: int


class Lora(Struct, frozen=True):
    """The adapter that the image expert computes with."""

    digest: str
    scale: float


class ImageSpanJob(StageJob, frozen=True, kw_only=True):
    """Compute and publish one span of a source image: its VAE span with `noise`, else its ViT span."""

    prefix: Prefix
    pixels: Blob  # RGB bytes, row by row
    size: tuple[int, int]
    noise: Noise | None
    publish_key: str
    lora: Lora | None = None  # of a VAE span


class Guidance(Struct, frozen=True):
    text_scale: float
    image_scale: float
    interval: tuple[float, float]
    renorm_type: RenormType
    renorm_min: float


class DenoiseJob(StageJob, frozen=True, kw_only=True):
    """Make a picture. It is published as its RGB bytes, followed by its float32 latent."""

    branches: dict[str, Prefix]
    size: tuple[int, int]
    noise: Noise
    time_points: int
    timestep_shift: float
    guidance: Guidance
    publish_key: str
    step_cache: float = 0.0
    previews: int = 0
    priority: int = 0
    call: str = ""  # the id in its `CallInfo`
    lora: Lora | None = None


class CallInfo(Struct, frozen=True):
    """What the OpenAI routes know of a request, and send as the Triton parameter `CALL_PARAMETER`."""

    id: str = ""  # shared by the requests of one call
    followers: Annotated[int, Meta(ge=0)] = 0  # come once this one is queued, and are admitted with it
    seed_is_random: bool = False  # though it is among the inputs, so no later request will have it
    waited_s: Annotated[float, Meta(ge=0)] = 0.0  # since the call arrived


CALL_PARAMETER = "omni_call"


class RequestPayload(Message, frozen=True):
    """A client's request. Anyone can send one, so the coordinator checks it again."""

    inputs: dict[str, Any]
    files: tuple[bytes, ...]
    arrived: float | None = None  # by this host's monotonic clock
    call: CallInfo = CallInfo()


class RequestJob(Message, frozen=True, kw_only=True):
    id: str
    request_id: str
    payload: RequestPayload
    trace: dict[str, str] = {}  # W3C's headers, if Triton traces it with OpenTelemetry


class Tokens(Message, frozen=True):
    """Newly confirmed tokens. A stop token is included."""

    job_id: str
    ids: tuple[int, ...]
    # These two are as in `Finished`, which a job that is stopped never sends.
    kernels: str = ""
    seconds: dict[str, float] = {}  # so far


class Stepped(Message, frozen=True):
    job_id: str
    step: int
    steps: int
    preview: bytes = b""  # RGB, row by row: the finished picture as it is now estimated


class Finished(Message, frozen=True):
    job_id: str
    seconds: dict[str, float]  # by the names of `timings_ms`
    ticket: Ticket | None = None
    picture: Blob | None = None
    kernels: str = ""  # those of ours that the stage computes with


class Progress(Message, frozen=True):
    job_id: str
    info: dict[str, Any]
    text: str = ""
    preview: bytes = b""  # a file


class Picture(Struct, frozen=True):
    size: tuple[int, int]
    pixels: bytes  # RGB, row by row
    format: ImageFormat

    def __post_init__(self) -> None:
        if min(self.size) < 1 or 3 * self.size[0] * self.size[1] != len(self.pixels):
            raise ValueError("the pixels do not fill the size")

    def encode(self) -> bytes:
        return images.encode(Image.frombytes("RGB", self.size, self.pixels), self.format)


class Answer(Message, frozen=True):
    job_id: str
    info: dict[str, Any]
    text: str
    picture: Picture | None
    latent: bytes  # float32, in the shape that `info` gives

    def to_result(self) -> Result:
        file = self.picture.encode() if self.picture else b""
        latent = np.frombuffer(self.latent, np.float32).reshape(self.info["latent_shape"]).copy()
        return Result(self.text, file, latent, self.info)


class Failure(Message, frozen=True):
    """A `RequestError` as a value."""

    code: str
    detail: str
    reason: Reason | None

    @classmethod
    def of(cls, error: RequestError) -> "Failure":
        return cls(error.code, error.detail, error.reason)

    @property
    def error(self) -> RequestError:
        return ERRORS[self.code](self.detail, self.reason)


class Failed(Message, frozen=True):
    job_id: str
    failure: Failure

    @classmethod
    def of(cls, job_id: str, error: RequestError) -> "Failed":
        return cls(job_id, Failure.of(error))


class Displaced(Failed, frozen=True):
    """A job ended through no fault of its own, and may run again. It never leaves the process."""


Job = TextJob | ImageSpanJob | DenoiseJob | RequestJob
Event = Tokens | Stepped | Finished | Progress | Answer | Failed
Ending = Finished | Answer | Failed
Emit = Callable[[Event], None]

_Job = TypeVar("_Job", contravariant=True)


class Worker(Protocol[_Job]):
    """A stage or the coordinator, in this process or in another. `submit` and `abort` never wait."""

    def submit(self, job: _Job, emit: Emit) -> None:
        """Start `job`. `emit` gets its events in order, the last of them its one `Ending`."""

    def abort(self, job_id: str) -> None:
        """End the job early. An unknown or ended job is ignored."""

    def close(self) -> None: ...
