"""What a request gives back."""

import io
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from triton_omni import images
from triton_omni.jobs import Answer


@dataclass(frozen=True)
class Update:
    """Progress. `event` is `queued`, `text` (with a piece of `text`) or `step` (`step` of `steps`)."""

    event: str
    text: str = ""
    step: int = 0
    steps: int = 0


@dataclass(frozen=True, eq=False)
class Result:
    text: str
    image_bytes: bytes = field(repr=False)  # the file; empty if there is no picture
    latent: NDArray[np.float32] = field(repr=False)  # no rows unless `return_latent` was set
    info: dict[str, Any]

    @cached_property
    def image(self) -> Image.Image | None:
        return Image.open(io.BytesIO(self.image_bytes)) if self.image_bytes else None


def to_update(info: dict[str, Any], text: str) -> Update:
    return Update(info["event"], text, info.get("step", 0), info.get("steps", 0))


def to_result(answer: Answer) -> Result:
    file = b""
    if picture := answer.picture:
        file = images.encode(Image.frombytes("RGB", picture.size, picture.pixels), picture.format)
    latent = np.frombuffer(answer.latent, np.float32).reshape(answer.info["latent_shape"]).copy()
    return Result(answer.text, file, latent, answer.info)
