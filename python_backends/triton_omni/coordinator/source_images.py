"""A request's image files. Each is decoded only if its size is unknown or one of its spans is not cached."""

import hashlib
import threading
from collections.abc import Sequence

from PIL import Image

from triton_omni.api import images
from triton_omni.api.conversation import ImagePart
from triton_omni.api.images import Size
from triton_omni.coordinator.image_decoder import ImageDecoder
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.span_keys import digest
from triton_omni.jobs.intake import check_limit


class SourceImages:
    """All samples of a request share it."""

    def __init__(
        self, files: Sequence[ImagePart], scope: Sequence[str], decoder: ImageDecoder, context: RequestContext
    ) -> None:
        self._decoder = decoder
        self._files = [self._unwrap(file, context) for file in files]
        self._fitted: dict[int, Image.Image] = {}
        self._decoding = threading.Lock()  # its holder has the same deadline as those who wait for it
        # Without the scope, the time to decode would tell whether another tenant had sent the file.
        self.digests = [digest(scope, hashlib.sha256(file.data).digest()) for file in self._files]

    def upright_sizes(self, context: RequestContext) -> list[Size]:
        """Raise if a file is damaged."""
        # Files that look damaged go first, then the smallest, so that a refusal does not wait for the others.
        ranks = [(images.ends_properly(file.data), len(file.data)) for file in self._files]
        sizes = {
            source: self._decoder.known_size(self.digests[source]) or self._decode(source, context)
            for source in sorted(range(len(ranks)), key=ranks.__getitem__)
        }
        return [sizes[source] for source in range(len(ranks))]

    def pixels(self, source: int, size: Size, context: RequestContext) -> bytes:
        with self._decoding:
            if source not in self._fitted:
                self._decode(source, context)
        return images.resize(self._fitted[source], size).tobytes()

    def _unwrap(self, file: ImagePart, context: RequestContext) -> ImagePart:
        context.check(f"reading {file.field}")
        data = images.unwrap(file.data, file.field)
        check_limit(file.field, len(data), "bytes long", self._decoder.settings, "max_image_bytes")
        return ImagePart(file.field, data)

    def _decode(self, source: int, context: RequestContext) -> Size:
        size, self._fitted[source] = self._decoder.decode(context, self._files[source], self.digests[source])
        return size
