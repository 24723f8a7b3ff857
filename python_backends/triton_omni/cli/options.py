"""Makes command-line flags from a pydantic model's fields. The model checks their values."""

import os
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from triton_omni.api.errors import InvalidArgument, quote
from triton_omni.settings import AR_ENGINE_VARIABLE, Settings, parse_settings, spellings
from triton_omni.settings.config_file import read_config_file

Callback = TypeVar("Callback", bound=Callable[..., Any])

_PAIR_METAVARS = {"cfg_interval": "LOW HIGH", "sde_window": "FIRST COUNT"}


def flags(model: type[BaseModel], names: Collection[str]) -> Callable[[Callback], Callback]:
    def decorate(command: Callback) -> Callback:
        for name in reversed(list(names)):
            command = _flag(name, model.model_fields[name], is_setting=model is Settings)(command)
        return command

    return decorate


def settings_flags(names: Collection[str] = Settings.model_fields) -> Callable[[Callback], Callback]:
    config = click.option("--config", type=Path, metavar="FILE", help="A YAML file of serve's settings.")
    return lambda command: config(flags(Settings, names)(command))


def given(values: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in values.items() if value not in (None, ())}


def read_settings(config: Path | None, values: Mapping[str, object], **defaults: object) -> Settings:
    """Flags override the file."""
    return parse_settings({**defaults, **(read_config_file(config) if config else {}), **given(values)})


def servers_defaults() -> dict[str, object]:
    """Return the defaults that a container image sets. The config file and the flags override them."""
    return {"ar_engine": engine} if (engine := os.environ.get(AR_ENGINE_VARIABLE)) else {}


def _flag(name: str, field: FieldInfo, *, is_setting: bool) -> Callable[[Callback], Callback]:
    flag = name.replace("_", "-")
    default = "" if field.default in (None, "", ()) else f" Default: {str(field.default).lower()}."
    common: dict[str, Any] = {"help": f"{field.description}{default}", "hidden": not field.description}
    if field.annotation in (bool, bool | None):
        return click.option(f"--{flag}/--no-{flag}", default=None, **common)
    members = (get_args(x)[0] if get_origin(x) is Annotated else x for x in get_args(field.annotation))
    kinds = field.annotation, *members
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    repeats = ... in kinds
    if int in kinds and not is_setting:
        common["callback"] = _whole_input
    if not repeats and tuple in map(get_origin, kinds):
        return click.option(f"--{flag}", nargs=2, metavar=_PAIR_METAVARS[name], **common)
    return click.option(f"--{flag}", multiple=repeats, metavar="|".join(choices) or "VALUE", **common)


def _whole_input(_: click.Context, flag: click.Parameter, typed: str | None) -> object:
    """Read a request's whole number as a setting's is read. pydantic alone would take 600.000 for 600."""
    read = spellings.milliseconds if str(flag.name).endswith("_ms") else spellings.whole_number
    try:
        return None if typed is None else read(typed)
    except ValueError as error:
        raise InvalidArgument(f"{flag.name} is {quote(typed)}: {error}") from None
