"""A request's image files, each decoded only if its size is unknown or one of its spans must be computed."""

import hashlib
import math
import threading
from collections.abc import Sequence
from contextlib import nullcontext

from PIL import Image

from triton_omni import images
from triton_omni.bagel.config import BagelConfig
from triton_omni.bagel.geometry import Size, fit_for_vae
from triton_omni.coordinator.errand import Errand
from triton_omni.coordinator.span_keys import digest
from triton_omni.intake import ImageFile

_LARGE_IMAGE_PIXELS = 4_000_000
_REMEMBERED_FILES = 4096


class Decoder:
    """Shared by all requests. It remembers which files were sound, and their sizes when upright."""

    def __init__(self, config: BagelConfig, remembers: bool) -> None:
        self._config, self._most = config, _REMEMBERED_FILES if remembers else 0
        self._large_decodes = threading.Semaphore(2)  # one can take half a gigabyte
        self._lock = threading.Lock()
        self._sizes: dict[bytes, Size] = {}  # least recently used first

    def known_size(self, file_digest: bytes) -> Size | None:
        with self._lock:
            if size := self._sizes.pop(file_digest, None):
                self._sizes[file_digest] = size
            return size

    def decode(self, errand: Errand, file: ImageFile, file_digest: bytes) -> tuple[Size, Image.Image]:
        """Return the upright size, and the image at the size from which its spans are made."""
        with self._large_decodes if math.prod(file.stored_size) > _LARGE_IMAGE_PIXELS else nullcontext():
            errand.check()
            image = images.decode(file.data, file.field)
            size = Size(*image.size)
            fitted = images.resize(image, fit_for_vae(size, self._config))
        with self._lock:
            self._sizes[file_digest] = size
            if len(self._sizes) > self._most:
                del self._sizes[next(iter(self._sizes))]
        return size, fitted


class SourceImages:
    def __init__(self, files: Sequence[ImageFile], salt: str, decoder: Decoder, errand: Errand) -> None:
        self._files, self._decoder, self._errand = files, decoder, errand
        self._fitted: dict[int, Image.Image] = {}
        # Salted, or the time to decode would tell whether another tenant had sent the file.
        self.digests = [digest(salt, hashlib.sha256(file.data).digest()) for file in files]

    def upright_sizes(self) -> list[Size]:
        """Raise if a file is damaged."""
        # Likely damage first, and then the cheapest, so that a refusal does not wait for the other images.
        ranks = [(images.ends_properly(file.data), len(file.data)) for file in self._files]
        sizes = {
            source: self._decoder.known_size(self.digests[source]) or self._decode(source)
            for source in sorted(range(len(ranks)), key=ranks.__getitem__)
        }
        return [sizes[source] for source in range(len(ranks))]

    def pixels(self, source: int, size: Size) -> bytes:
        if source not in self._fitted:
            self._decode(source)
        return images.resize(self._fitted[source], size).tobytes()

    def _decode(self, source: int) -> Size:
        file, file_digest = self._files[source], self.digests[source]
        size, self._fitted[source] = self._decoder.decode(self._errand, file, file_digest)
        return size
