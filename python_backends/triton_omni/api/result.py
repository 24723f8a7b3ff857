"""What a request gives back."""

import io
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image


@dataclass(frozen=True)
class Update:
    """Progress: `queued` (behind `position` pictures), `text` (a piece of it), `step` (of `steps`), or
    `preview` (number `index`, from 0).
    """

    event: str
    text: str = ""
    step: int = 0
    steps: int = 0
    position: int = 0
    index: int = 0
    image_bytes: bytes = field(default=b"", repr=False)  # a preview's file

    @property
    def image(self) -> Image.Image | None:
        return _open(self.image_bytes)


@dataclass(frozen=True, eq=False)
class Result:
    text: str
    image_bytes: bytes = field(repr=False)  # the file; empty if there is no picture
    latent: NDArray[np.float32] = field(repr=False)  # no rows unless `return_latent` was set
    info: dict[str, Any]

    @cached_property
    def image(self) -> Image.Image | None:
        return _open(self.image_bytes)


def to_update(info: dict[str, Any], text: str, file: bytes) -> Update:
    numbers = {name: info.get(name, 0) for name in ("step", "steps", "position", "index")}
    return Update(info["event"], text, image_bytes=file, **numbers)


def _open(file: bytes) -> Image.Image | None:
    return Image.open(io.BytesIO(file)) if file else None
