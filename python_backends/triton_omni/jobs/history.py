"""Which of a request's pictures is being edited, and which may be dropped to make room."""

from collections.abc import Sequence

from triton_omni.api.conversation import DroppedImage, ImagePart, Part


def edited_picture(files: Sequence[ImagePart]) -> int:
    """Return the index of the last turn's first picture, or else of the history's last."""
    return next((index for index, file in enumerate(files) if not file.history), len(files) - 1)


def drop_oldest(parts: Sequence[Part], count: int) -> tuple[Part, ...]:
    """Drop up to `count` pictures. They all come before the one that is being edited."""
    places = [place for place, part in enumerate(parts) if isinstance(part, ImagePart)]
    edited = edited_picture([part for part in parts if isinstance(part, ImagePart)])
    dropped = set(places[: max(min(count, edited), 0)])
    return tuple(DroppedImage(part.field) if place in dropped else part for place, part in enumerate(parts))
