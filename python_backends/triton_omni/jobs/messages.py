"""The jobs that workers take, and the events that they emit. All of them can cross a process boundary."""

import math
from collections.abc import Callable
from typing import Annotated, Any, Protocol, TypeVar

import numpy as np
from msgspec import Meta, Struct
from numpy.typing import NDArray
from PIL import Image

from triton_omni.api import images
from triton_omni.api.conversation import Part
from triton_omni.api.errors import ERRORS, Reason, RequestError
from triton_omni.api.request import ImageFormat, RenormType
from triton_omni.api.result import Result, Trajectory
from triton_omni.jobs.costs import Work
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
    min_p: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    prompt_ids: tuple[int, ...] = ()  # each once, and only with a `repetition_penalty`
    earlier_ids: tuple[int, ...] = ()  # what earlier jobs have decoded of this text
    top_logprobs: int | None = None  # None returns no log-probabilities at all
    grammar: str = ""  # llguidance's; such a text is decoded by one job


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


class CheckedUpload(Struct, frozen=True):
    """An uploaded adapter that fits the model, in a file of this host's run folder."""

    path: bytes
    digest: str
    size: int  # the file's, or that in the model's dtype if it is larger


class Upload(Struct, frozen=True):
    """Where a stage finds an uploaded adapter that it does not have yet."""

    name: str
    blob: Blob
    size: int  # as in `CheckedUpload`


class Lora(Struct, frozen=True):
    """The adapter that the image expert computes with."""

    digest: str
    scale: float
    upload: Upload | None = None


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


class Inpainting(Struct, frozen=True):
    """Only the marked cells of the latent are drawn. The others follow the source."""

    pixels: Blob  # the source, in RGB at the size that is drawn
    marked: Blob  # 1 or 0 for each cell, row by row


class SdeWindow(Struct, frozen=True):
    """The updates that add noise."""

    first: int
    count: int
    noise_level: float


class DenoiseJob(StageJob, frozen=True, kw_only=True):
    """Draw a picture. It can publish `pixels`, in RGB, and the `latent` and the `trajectory`, in float32.

    A trajectory is stored as its latents, then its times, and then its log-probabilities.
    """

    branches: dict[str, Prefix]
    size: tuple[int, int]
    noise: Noise
    time_points: int
    timestep_shift: float
    guidance: Guidance
    work: Work
    output_keys: dict[str, str]  # where to publish each output that is wanted
    step_cache: float = 0.0
    previews: int = 0
    priority: int = 0
    group: str = ""  # the same for all samples of one request
    lora: Lora | None = None
    inpainting: Inpainting | None = None
    sde: SdeWindow | None = None


class CallInfo(Struct, frozen=True):
    """What a request has besides its inputs. The OpenAI routes send it as the parameter `CALL_PARAMETER`.

    With that parameter, the input `messages` holds the parts that the route has parsed, in MessagePack.
    """

    samples: Annotated[int, Meta(ge=1)] = 1  # `n`; sample i uses the seed + i
    waited_s: Annotated[float, Meta(ge=0)] = 0.0  # since the call arrived


CALL_PARAMETER = "omni_call"


class RequestPayload(Message, frozen=True):
    """A client's request. Anyone can send one, so the coordinator checks it again."""

    inputs: dict[str, Any]
    parts: tuple[Part, ...]  # all that comes before the prompt
    arrived: float | None = None  # by this host's monotonic clock
    call: CallInfo = CallInfo()


class RequestJob(Message, frozen=True, kw_only=True):
    id: str
    request_id: str
    payload: RequestPayload
    trace: dict[str, str] = {}  # W3C's headers, if Triton traces it with OpenTelemetry


class Logprobs(Struct, frozen=True):
    """A token's log-probability, and the likeliest tokens with theirs, in descending order."""

    chosen: float
    top: tuple[tuple[int, float], ...] = ()


class Tokens(Message, frozen=True):
    """Newly confirmed tokens. A stop token is included."""

    job_id: str
    ids: tuple[int, ...]
    # `Finished` has these two as well, but a job that is stopped early never sends it.
    kernels: str = ""
    seconds: dict[str, float] = {}  # so far
    logprobs: tuple[Logprobs, ...] = ()  # one for each id, if the job asks for them


class Stepped(Message, frozen=True):
    job_id: str
    step: int
    steps: int
    preview: bytes = b""  # RGB, row by row: the finished picture as it is now estimated


class Finished(Message, frozen=True):
    job_id: str
    seconds: dict[str, float]  # by the names of `timings_ms`
    ticket: Ticket | None = None
    outputs: dict[str, Blob] = {}
    kernels: str = ""  # those of ours that the stage computes with


class Progress(Message, frozen=True):
    job_id: str
    info: dict[str, Any]
    text: str = ""
    preview: bytes = b""  # a file, which may be dropped on the way
    picture: bytes = b""  # a finished picture's file, which may not


class PictureFile(Struct, frozen=True, tag=True):
    """A picture that the coordinator has encoded already."""

    file: bytes
    latent: bytes

    def encode(self) -> bytes:
        return self.file


class Picture(Struct, frozen=True, tag=True):
    size: tuple[int, int]
    pixels: bytes  # RGB, row by row
    format: ImageFormat
    quality: int
    latent: bytes = b""  # float32, if it was asked for

    def __post_init__(self) -> None:
        if min(self.size) < 1 or 3 * self.size[0] * self.size[1] != len(self.pixels):
            raise ValueError("the pixels do not fill the size")

    @property
    def image(self) -> Image.Image:
        return Image.frombytes("RGB", self.size, self.pixels)

    def encode(self) -> bytes:
        return images.encode(self.image, self.format, self.quality)


AnswerPart = str | Picture | PictureFile


class Sample(Message, frozen=True):
    """The answer for one of a request's seeds."""

    job_id: str
    info: dict[str, Any]
    parts: tuple[AnswerPart, ...]
    trajectory: Blob | None = None  # in the coordinator's outbox

    def to_result(self, take: Callable[[Blob], NDArray[np.uint8]]) -> Result:
        """`take` removes a blob from the outbox, so only one call can succeed."""
        trajectory = self._unpack(take(self.trajectory).view(np.float32)) if self.trajectory else None
        latents = b"".join(part.latent for part in self.parts if not isinstance(part, str))
        rows = np.frombuffer(latents, np.float32).reshape(self.info["latent_shape"]).copy()
        contents = [part if isinstance(part, str) else part.encode() for part in self.parts]
        return Result.of(contents, rows, self.info, trajectory)

    def _unpack(self, values: NDArray[np.float32]) -> Trajectory:
        shape = self.info["trajectory_shape"]
        latents, rest = np.split(values, [math.prod(shape)])
        # Without the copy, a caller who keeps only the log-probabilities would keep the latents alive.
        return Trajectory(latents.reshape(shape), *rest.reshape(2, -1).copy())


class Answer(Sample, frozen=True):
    """The sample that finishes last, which ends its request. Most requests have no other."""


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
    """A job lost its replica, and may run again on another. This event never leaves the process."""


Job = TextJob | ImageSpanJob | DenoiseJob | RequestJob
Event = Tokens | Stepped | Finished | Progress | Sample | Answer | Failed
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
