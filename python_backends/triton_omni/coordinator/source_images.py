"""A request's image files, each decoded only if its size is unknown or one of its spans must be computed."""

import hashlib
from collections.abc import Sequence

from PIL import Image

from triton_omni.api import images
from triton_omni.api.images import Size
from triton_omni.coordinator.image_decoder import ImageDecoder
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.span_keys import digest
from triton_omni.jobs.intake import ImageFile, check_limit


class SourceImages:
    def __init__(
        self, files: Sequence[ImageFile], scope: Sequence[str], decoder: ImageDecoder, context: RequestContext
    ) -> None:
        self._decoder, self._context = decoder, context
        self._files = list(map(self._unwrap, files))
        self._fitted: dict[int, Image.Image] = {}
        # Scoped, or the time to decode would tell whether another tenant had sent the file.
        self.digests = [digest(scope, hashlib.sha256(file.data).digest()) for file in self._files]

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

    def _unwrap(self, file: ImageFile) -> ImageFile:
        self._context.check(f"reading {file.field}")
        data = images.unwrap(file.data, file.field)
        check_limit(file.field, len(data), "bytes long", self._decoder.settings, "max_image_bytes")
        return ImageFile(file.field, data)

    def _decode(self, source: int) -> Size:
        file, file_digest = self._files[source], self.digests[source]
        size, self._fitted[source] = self._decoder.decode(self._context, file, file_digest)
        return size
