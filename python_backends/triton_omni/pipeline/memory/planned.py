"""Settings as the plan leaves them."""

from collections.abc import Mapping

from pydantic import Field

from triton_omni.api.errors import SetupError, quote
from triton_omni.runtime.settings import Settings, parse_settings


class PlannedSettings(Settings):
    """With the DiT stage's budgets. They have no flag, but reach it as parameters like the rest."""

    resident_tokens: int | None = None
    held_tokens: int | None = None
    graph_tokens: int | None = None
    fallback: Settings | None = Field(None, exclude=True)  # if the engine that `auto` chose does not start

    @classmethod
    def of(cls, settings: Settings, **changes: object) -> "PlannedSettings":
        return cls.model_construct(None, **{**dict(settings), **changes})

    @classmethod
    def parse(cls, parameters: Mapping[str, str]) -> "PlannedSettings":
        """From a `config.pbtxt`."""
        rest, budgets = dict(parameters), {}
        for name in "resident_tokens", "held_tokens", "graph_tokens":
            if (text := rest.pop(name, None)) is not None:
                if not text.isdecimal():
                    raise SetupError(f"{name} is {quote(text)}: must be a whole number")
                budgets[name] = int(text)
        return cls.of(parse_settings(rest), **budgets)
