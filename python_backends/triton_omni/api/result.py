"""What a request gives back."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image


@dataclass(frozen=True)
class Update:
    """News of the answer's part number `part`.

    `event` is `queued` (behind `position` pictures), `text`, `step` (of `steps`), `preview` (of `index`) or
    `image`, which is a finished picture of an interleaved answer.
    """

    event: str
    text: str = ""
    step: int = 0
    steps: int = 0
    position: int = 0
    index: int = 0
    image_bytes: bytes = field(default=b"", repr=False)  # the file of a preview or a picture
    part: int = 0
    logprobs: tuple[dict[str, Any], ...] = field(default=(), repr=False)  # of the tokens since the last text
    sample: int = 0  # which of the answers of `generate_many` it is about

    @property
    def image(self) -> Image.Image | None:
        return _open(self.image_bytes)


class Trajectory(NamedTuple):
    """A picture's noisy updates. Update i starts at `times[i]`, and leads from `latents[i]` to the next."""

    latents: NDArray[np.float32]  # [updates + 1, patches, latent size]
    times: NDArray[np.float32]
    log_probs: NDArray[np.float32]

    @property
    def outputs(self) -> dict[str, NDArray[np.float32]]:
        return dict(zip(TRAJECTORY_OUTPUTS, self, strict=True))


TRAJECTORY_OUTPUTS = tuple(f"trajectory_{name}" for name in Trajectory._fields)  # Triton's names


@dataclass(frozen=True, eq=False)
class Result:
    text: str  # all texts, joined
    image_bytes: bytes = field(repr=False)  # the last picture's file; empty if there is no picture
    latent: NDArray[np.float32] = field(repr=False)  # the pictures' rows in order, if `return_latent` was set
    info: dict[str, Any]
    contents: tuple[str | bytes, ...] = field(default=(), repr=False)  # each part's text or file
    trajectory: Trajectory | None = field(default=None, repr=False)  # if `noise_level` is above 0

    @classmethod
    def of(
        cls,
        contents: Sequence[str | bytes],
        latent: NDArray[np.float32],
        info: dict[str, Any],
        trajectory: Trajectory | None = None,
    ) -> "Result":
        text = "".join(part for part in contents if isinstance(part, str))
        last_file = next((part for part in reversed(contents) if isinstance(part, bytes)), b"")
        return cls(text, last_file, latent, info, tuple(contents), trajectory)

    @property
    def texts(self) -> list[str]:
        return [part for part in self.contents if isinstance(part, str)]

    @property
    def files(self) -> list[bytes]:
        return [part for part in self.contents if isinstance(part, bytes)]

    @property
    def logprobs(self) -> list[dict[str, Any]]:
        """With the input `logprobs`, OpenAI's entry for each token."""
        return list(self.info.get("logprobs", ()))

    @cached_property
    def image(self) -> Image.Image | None:
        return _open(self.image_bytes)

    @cached_property
    def parts(self) -> list[str | Image.Image]:
        """The answer's texts and pictures, in order."""
        return [part if isinstance(part, str) else Image.open(io.BytesIO(part)) for part in self.contents]


def to_update(info: dict[str, Any], text: str, file: bytes) -> Update:
    numbers = {name: info.get(name, 0) for name in ("step", "steps", "position", "index", "part", "sample")}
    return Update(info["event"], text, image_bytes=file, logprobs=tuple(info.get("logprobs", ())), **numbers)


def content_part(part: str | bytes, image_format: str) -> dict[str, Any]:
    """Spell a text or a picture's file as OpenAI's chat does, which `messages` reads too."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return {"type": "image_url", "image_url": {"url": data_url(part, image_format)}}


def data_url(file: bytes, image_format: str) -> str:
    return f"data:image/{image_format};base64,{base64.b64encode(file).decode()}"


def _open(file: bytes) -> Image.Image | None:
    return Image.open(io.BytesIO(file)) if file else None
