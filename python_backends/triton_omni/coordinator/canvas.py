"""Turns what the model draws into the picture that was asked for: its size, and the pixels that are kept."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from triton_omni.api import images
from triton_omni.api.images import Size


@dataclass(frozen=True)
class Canvas:
    size: Size
    masked: Image.Image | None = None  # the source at that size, with alpha 0 where it may change

    def finish(self, drawn: Image.Image) -> Image.Image:
        picture = images.resize(drawn, self.size)
        if self.masked:  # the VAE alters even the pixels whose latent was kept
            picture.paste(self.masked, mask=self.masked)
        return picture

    def source_pixels(self, size: Size) -> bytes:
        assert self.masked
        return images.resize(self.masked.convert("RGB"), size).tobytes()

    def marked_cells(self, cells: Size) -> bytes:
        """Return a byte for each cell of the latent, which is 1 if any of its pixels may change."""
        assert self.masked
        marked = Image.fromarray(np.asarray(self.masked.getchannel("A")) == 0).convert("F")
        return (np.asarray(marked.resize(cells, Image.Resampling.BOX)) > 0).tobytes()
