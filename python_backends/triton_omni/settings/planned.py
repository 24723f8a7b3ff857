"""The settings, together with what the memory plan and the launcher add to them."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field, InstanceOf, NonNegativeInt

from triton_omni.settings import LIST, Settings


def _checked_caps(caps: tuple[str, ...]) -> tuple[str, ...]:
    if not all(re.fullmatch(r"((ar|dit)@cuda:[0-9]+=[0-9]+)?", cap) for cap in caps):
        raise ValueError("must be like dit@cuda:0=30000000000")
    return tuple(filter(None, caps))


_Caps = Annotated[tuple[str, ...], AfterValidator(_checked_caps), LIST]


class PlannedSettings(Settings):
    """These have no flags, but reach the stages as `config.pbtxt` parameters like any setting."""

    resident_tokens: NonNegativeInt | None = None
    held_tokens: NonNegativeInt | None = None
    graph_tokens: NonNegativeInt | None = None  # only a plan knows whether there is memory for CUDA graphs
    memory_caps: _Caps = ()  # STAGE@DEVICE=BYTES for each process on a shared GPU
    uploads_folder: str | None = None  # the launcher's, which outlasts a restart
    model_ids: Annotated[tuple[str, ...], LIST] = ()  # those that the OpenAI routes list, if they are on
    fallback: InstanceOf[Settings] | None = Field(None, exclude=True)  # if `auto`'s engine does not start

    @classmethod
    def of(cls, settings: Settings, **changes: object) -> "PlannedSettings":
        return cls.model_construct(None, **{**dict(settings), **changes})

    def memory_cap(self, stage: str, device: str) -> int | None:
        size = dict(cap.split("=") for cap in self.memory_caps).get(f"{stage}@{device}")
        return None if size is None else int(size)
