"""A request's image files. Each is decoded only if its size is unknown or one of its spans is not cached."""

import hashlib
import threading
from collections.abc import Sequence

from msgspec.structs import replace
from PIL import Image

from triton_omni.api import images
from triton_omni.api.conversation import ImagePart, MaskPart
from triton_omni.api.errors import InvalidArgument
from triton_omni.api.images import Size
from triton_omni.coordinator.image_decoder import ImageDecoder
from triton_omni.coordinator.request_context import RequestContext
from triton_omni.coordinator.span_keys import digest
from triton_omni.jobs.intake import check_limit

_File = ImagePart | MaskPart


class SourceImages:
    """All samples of a request share it."""

    def __init__(
        self,
        files: Sequence[_File],
        scope: Sequence[str],
        decoder: ImageDecoder,
        context: RequestContext,
    ) -> None:
        """`files` are the sources in order, and any mask. Their URLs are fetched together."""
        self._decoder = decoder
        unwrapped = self._unwrap(files, context)
        self._files = [file for file in unwrapped if isinstance(file, ImagePart)]
        self._mask = next((file for file in unwrapped if isinstance(file, MaskPart)), None)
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

    def pixels(self, source: int, size: Size, context: RequestContext, *, from_file: bool) -> bytes:
        if from_file:
            return self._decoder.read(context, self._files[source], size)[1].tobytes()
        with self._decoding:
            if source not in self._fitted:
                self._decode(source, context)
        return images.resize(self._fitted[source], size).tobytes()

    def masked(self, source: int, size: Size, context: RequestContext) -> Image.Image:
        """Return the source at `size` in RGBA, with alpha 0 where it is to be edited and 255 elsewhere."""
        mask = self._mask
        assert mask is not None
        mask_size, alpha = self._decoder.read(context, mask, size)
        source_size, picture = self._decoder.read(context, self._files[source], size)
        if mask_size != source_size:
            given, needed = (f"{width}x{height}" for width, height in (mask_size, source_size))
            field = self._files[source].field
            raise InvalidArgument(f"{mask.field} is {given}: must be the size of {field}, which is {needed}")
        picture.putalpha(alpha)
        return picture

    def _unwrap(self, files: Sequence[_File], context: RequestContext) -> list[_File]:
        unwrapped, settings = [], self._decoder.settings
        urls: dict[bytes, str] = {}
        for file in files:
            context.check(f"reading {file.field}")
            data = images.unwrap(file.data, file.field)
            if not images.is_url(data):
                check_limit(file.field, len(data), "bytes long", settings, "max_image_bytes")
            else:
                urls.setdefault(data, file.field)
            unwrapped.append(replace(file, data=data))
        if not urls:
            return unwrapped
        from triton_omni.coordinator.image_fetcher import fetch  # here, as aiohttp is slow to import

        fetched = fetch(urls, settings, context)
        return [
            replace(file, data=fetched[file.data]) if images.is_url(file.data) else file for file in unwrapped
        ]

    def _decode(self, source: int, context: RequestContext) -> Size:
        size, self._fitted[source] = self._decoder.decode(context, self._files[source], self.digests[source])
        return size
