"""What the parts ask of each other, and what they answer. All of it can cross a process boundary."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from triton_omni.kv.ticket import Blob, Prefix, Ticket
from triton_omni.request import ImageFormat, RenormType


class Message(Struct, frozen=True, tag=True, forbid_unknown_fields=True):
    pass


class StageJob(Message, frozen=True, kw_only=True):
    id: str
    request_id: str  # for logs
    timeout_s: float  # a duration, as clocks differ between hosts


class Decoding(Struct, frozen=True):
    """The n-th token of an answer always uses draw n of `seed`, however many jobs the answer takes."""

    max_tokens: int
    stop_ids: tuple[int, ...] = ()
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    first_draw: int = 0


class TextJob(StageJob, frozen=True, kw_only=True):
    """The one job of every AR engine: load `prefix`, run `ids`, maybe decode, maybe publish.

    What is published is the KV of `ids` and of every decoded token but the last.
    """

    prefix: Prefix
    ids: tuple[int, ...]
    decoding: Decoding | None = None
    publish_key: str | None = None


class Noise(Struct, frozen=True):
    """The `count` normals that a request's generator gives after its `earlier` draws."""

    seed: int
    earlier: tuple[int, ...]
    count: int


class ImageSpanJob(StageJob, frozen=True, kw_only=True):
    """Compute and publish one span of a source image: its VAE span with `noise`, else its ViT span."""

    prefix: Prefix
    pixels: Blob  # RGB bytes, row by row
    size: tuple[int, int]
    noise: Noise | None
    publish_key: str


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


class Order(Message, frozen=True):
    """A client's request. Anyone can send one, so the coordinator checks it again."""

    inputs: dict[str, Any]
    files: tuple[bytes, ...]


class RequestJob(Message, frozen=True, kw_only=True):
    id: str
    request_id: str
    order: Order


class Tokens(Message, frozen=True):
    """Newly confirmed tokens. A stop token is included."""

    job_id: str
    ids: tuple[int, ...]
    kernels: str = ""  # as in `Finished`, which a job that is stopped never sends


class Stepped(Message, frozen=True):
    job_id: str
    step: int
    steps: int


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


class Picture(Struct, frozen=True):
    size: tuple[int, int]
    pixels: bytes  # RGB, row by row
    format: ImageFormat

    def __post_init__(self) -> None:
        if min(self.size) < 1 or 3 * self.size[0] * self.size[1] != len(self.pixels):
            raise ValueError("the pixels do not fill the size")


class Answer(Message, frozen=True):
    job_id: str
    info: dict[str, Any]
    text: str
    picture: Picture | None
    latent: bytes  # float32, in the shape that `info` gives


class Failed(Message, frozen=True):
    job_id: str
    message: str  # the text of a RequestError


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
