"""The settings, together with the budgets that the memory plan has computed."""

import re
from collections.abc import Mapping

from pydantic import Field

from triton_omni.api.errors import SetupError, quote
from triton_omni.settings import Settings, parse_settings

_CAP = re.compile(r"(ar|dit)@cuda:\d+=\d+", re.ASCII)


class PlannedSettings(Settings):
    """The budgets have no flags, but reach the stages as `config.pbtxt` parameters like any setting."""

    resident_tokens: int | None = None
    held_tokens: int | None = None
    graph_tokens: int | None = None  # only a plan knows whether there is memory for CUDA graphs
    memory_caps: tuple[str, ...] = ()  # STAGE@DEVICE=BYTES for each process that shares a GPU
    fallback: Settings | None = Field(None, exclude=True)  # if the engine that `auto` chose does not start

    @classmethod
    def of(cls, settings: Settings, **changes: object) -> "PlannedSettings":
        return cls.model_construct(None, **{**dict(settings), **changes})

    @classmethod
    def parse(cls, parameters: Mapping[str, str]) -> "PlannedSettings":
        """Read the parameters of a `config.pbtxt`."""
        rest, budgets = dict(parameters), {}
        for name in "resident_tokens", "held_tokens", "graph_tokens":
            if (text := rest.pop(name, None)) is not None:
                if not text.isdecimal():
                    raise SetupError(f"{name} is {quote(text)}: must be a whole number")
                budgets[name] = int(text)
        caps = tuple(filter(None, rest.pop("memory_caps", "").split(",")))
        if wrong := [cap for cap in caps if not _CAP.fullmatch(cap)]:
            raise SetupError(f"memory_caps has {quote(wrong[0])}: must be like dit@cuda:0=30000000000")
        return cls.of(parse_settings(rest), **budgets, memory_caps=caps)

    def memory_cap(self, stage: str, device: str) -> int | None:
        size = dict(cap.split("=") for cap in self.memory_caps).get(f"{stage}@{device}")
        return None if size is None else int(size)
