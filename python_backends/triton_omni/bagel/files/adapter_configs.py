"""Reads an adapter's settings under PEFT's names: those in its own header, and those that lie beside it."""

import ast
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from triton_omni.api.adapters import CONFIG_FILE, WEIGHTS_FILE
from triton_omni.api.errors import SetupError, quote
from triton_omni.bagel.files.download import in_its_repository
from triton_omni.bagel.files.weight_files import Files, downloaded
from triton_omni.bagel.spec.config import read_json

WAY_OUT = "merge it in the trainer, as with PEFT's merge_and_unload, and give the result with --model"

# With any of these, PEFT computes something other than the weight plus a multiple of B·A.
_VARIANTS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "modules_to_save",
    "trainable_token_indices",
    "layer_replication",
    "target_parameters",
    "alora_invocation_tokens",
    "arrow_config",
    "kasa_config",
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")
_SYNONYMS = {
    "lora_alpha": ("alpha", "network_alpha"),
    "r": ("rank", "lora_rank", "lora_r", "network_dim"),
    "use_rslora": ("rs_lora", "rslora"),
}
_VAGUE = ("alpha", "rank", "scale")  # among a trainer's arguments, these may be about anything
_SURELY_LORAS = re.compile(r"(|.*\.)(lora_alpha|network_alpha|use_rslora)")


class Config(NamedTuple):
    origin: str
    values: dict[str, Any]
    writer: Literal["peft", "kohya", "ai-toolkit"] = "peft"
    prefix: str = ""  # of the modules that it is for


def config_beside(file: Path, files: Files) -> Config | None:
    """Return the config in the file's folder, unless that is the folder of another PEFT adapter."""
    path = file.with_name(CONFIG_FILE)
    owners = (file.with_name(WEIGHTS_FILE), file.with_name("adapter_model.bin"))
    taken = any(files.glob(file.parent, owner.name) or in_its_repository(owner) for owner in owners)
    if not os.path.lexists(path) or (taken and file.name != WEIGHTS_FILE):
        return None
    return _plain(_under_pefts_names(Config(str(path), read_json(downloaded(path)))))


def configs_in_header(file: Path, metadata: Mapping[str, str]) -> list[Config]:
    header, where = _decoded(metadata), f"the header of {file}"
    for key in "lora_adapter_metadata", "ss_network_args":
        if not isinstance(header.get(key), dict | None):
            raise SetupError(f"{where}: {key} must be a JSON object, got {quote(header[key])}")
    # kohya's keys are read below. Its statistics of captions may look like settings.
    others = {key: value for key, value in header.items() if not key.startswith("ss_")}
    configs = list(_settings_in(others, where, file, is_loras=True))
    kohya = {
        name: header[f"ss_{name}"] for name in ("network_alpha", "network_dim") if f"ss_{name}" in header
    }
    if kohya := _decoded(header.get("ss_network_args") or {}) | kohya:
        configs.append(Config(f"ss_network_alpha and ss_network_args in {where}", kohya, "kohya"))
    if isinstance(software := header.get("software"), dict) and software.get("name") == "ai-toolkit":
        configs.append(Config(f"ai-toolkit, which {where} names,", {}, "ai-toolkit"))
    return [_plain(_under_pefts_names(config)) for config in configs]


def _settings_in(values: object, origin: str, file: Path, is_loras: bool) -> Iterator[Config]:
    """Find the settings in a trainer's arguments, at any depth."""
    if isinstance(values, str) and re.search(r"lora_alpha\W{0,3}[:=]", values) and file.name != WEIGHTS_FILE:
        raise SetupError(
            f"{origin} gives an alpha in a form that cannot be read; name the file {WEIGHTS_FILE}, "
            f"and write the alpha into an {CONFIG_FILE} beside it"
        )
    if isinstance(values, list):
        for each in values:
            yield from _settings_in(each, origin, file, is_loras)
    if not isinstance(values, dict):
        return
    values = _decoded(values)
    # For a pipeline, diffusers puts the component's name before each setting and each module.
    prefixes = [found[1] for name in values if (found := _SURELY_LORAS.fullmatch(name))]
    for prefix in dict.fromkeys([""] * is_loras + prefixes):
        own = {name.removeprefix(prefix): each for name, each in values.items() if name.startswith(prefix)}
        yield Config(origin, {k: v for k, v in own.items() if is_loras or k not in _VAGUE}, prefix=prefix)
    for name, each in values.items():
        is_named = bool(re.search(r"(?i)(?<![a-z])(lora|peft)", name))
        yield from _settings_in(each, f"{quote(name)} in {origin}", file, is_named)


def _decoded(values: Mapping[Any, Any]) -> dict[str, Any]:
    """A header holds only text, which trainers make with `json.dumps` or `str`."""

    def decode(text: str) -> object:
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        if text.startswith("{") or text in ("True", "False", "None"):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(text)
        return text

    items = sorted(values.items(), key=lambda item: str(item[0]))
    return {str(key): decode(value) if isinstance(value, str) else value for key, value in items}


def _under_pefts_names(config: Config) -> Config:
    values = dict(config.values)
    for name, synonyms in _SYNONYMS.items():
        given = [key for key in (name, *synonyms) if values.get(key) is not None]
        for key in given:
            if key != given[0] and values[key] != values[given[0]]:
                raise SetupError(f"{config.origin} gives {given[0]} and {key} different values")
            values[name] = values[key]
    return config._replace(values=values)


def _plain(config: Config) -> Config:
    values = config.values
    unusual = [key for key in _VARIANTS if values.get(key) and values[key] != "none"]
    for key, usual in ("peft_type", "lora"), ("bias", "none"):
        if str(values.get(key) or usual).lower().removeprefix("pefttype.") != usual:
            unusual.append(key)
    if str(values.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        unusual.append("init_lora_weights")
    if unusual:
        key = unusual[0]
        raise SetupError(
            f"{config.origin}: {key} is {quote(values[key])}, which is not plain LoRA; {WAY_OUT}"
        )
    return config
