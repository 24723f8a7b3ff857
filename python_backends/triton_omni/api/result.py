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
    """News of the answer's part number `part`.

    `event` is `queued` (behind `position` pictures), `text`, `step` (of `steps`) or `preview` (of `index`).
    """

    event: str
    text: str = ""
    step: int = 0
    steps: int = 0
    position: int = 0
    index: int = 0
    image_bytes: bytes = field(default=b"", repr=False)  # a preview's file
    part: int = 0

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

    @property
    def parts(self) -> list[str | Image.Image]:
        """The answer's texts and pictures, in order."""
        return [self.image if kind == "image" and self.image else self.text for kind in self.info["parts"]]


def to_update(info: dict[str, Any], text: str, file: bytes) -> Update:
    numbers = {name: info.get(name, 0) for name in ("step", "steps", "position", "index", "part")}
    return Update(info["event"], text, image_bytes=file, **numbers)


def _open(file: bytes) -> Image.Image | None:
    return Image.open(io.BytesIO(file)) if file else None
