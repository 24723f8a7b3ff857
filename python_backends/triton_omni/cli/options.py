"""Flags made from a pydantic model's fields. Values stay text, as the model checks them."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from triton_omni.settings import REPEATABLE, Settings, parse_settings, read_config_file

_Command = TypeVar("_Command", bound=Callable[..., Any])


def flags(model: type[BaseModel], names: Collection[str]) -> Callable[[_Command], _Command]:
    def decorate(command: _Command) -> _Command:
        for name in reversed(list(names)):
            command = _flag(name, model.model_fields[name])(command)
        return command

    return decorate


def settings_flags(names: Collection[str] = Settings.model_fields) -> Callable[[_Command], _Command]:
    config = click.option("--config", type=Path, metavar="FILE", help="YAML with serve's flags as keys.")
    return lambda command: config(flags(Settings, names)(command))


def given(values: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in values.items() if value not in (None, ())}


def read_settings(config: Path | None, values: Mapping[str, object]) -> Settings:
    """Flags override the file."""
    return parse_settings({**(read_config_file(config) if config else {}), **given(values)})


def _flag(name: str, field: FieldInfo) -> Callable[[_Command], _Command]:
    flag = name.replace("_", "-")
    default = "" if field.default in (None, "", ()) else f" Default: {str(field.default).lower()}."
    common: dict[str, Any] = {"help": f"{field.description}{default}", "hidden": not field.description}
    if field.annotation is bool:
        return click.option(f"--{flag}/--no-{flag}", default=None, **common)
    choices = [
        choice
        for kind in (field.annotation, *get_args(field.annotation))
        if get_origin(kind) is Literal
        for choice in get_args(kind)
    ]
    if name == "cfg_interval":
        return click.option(f"--{flag}", nargs=2, metavar="LOW HIGH", **common)
    repeats = name == "stop" or name in REPEATABLE
    return click.option(f"--{flag}", multiple=repeats, metavar="|".join(choices) or "VALUE", **common)
