"""The ids that mean the model itself on the OpenAI routes. No upload may take one over."""

import re
from collections.abc import Container

from triton_omni.api.request import Modality
from triton_omni.settings import Settings

BAGEL, BENCHMARK = "bagel", "bagel-benchmark"
MODALITIES: dict[str, Modality] = {"bagel-image": "image", "bagel-interleaved": "interleaved"}

_HUB_ID = "ByteDance-Seed/BAGEL-7B-MoT"
_LITELLM_PREFIX = "openai/"
_HUB_SNAPSHOT = re.compile(r"/models--([^/]+)--([^/]+)/snapshots/[^/]+(.*)$")


def listed_ids(settings: Settings) -> tuple[str, ...]:
    return BAGEL, *MODALITIES, *settings.served_model_name


def spellings_of(name: str) -> tuple[str, str]:
    return name, name.removeprefix(_LITELLM_PREFIX)


def means_the_model(name: str, listed: Container[str], path: str | None) -> bool:
    """`path` is the checkpoint's."""
    return any(
        each in listed or each in (BENCHMARK, _HUB_ID) or _names_checkpoint(each, path)
        for each in spellings_of(name)
    )


def _names_checkpoint(name: str, path: str | None) -> bool:
    """vLLM-Omni's clients send what `--model` was, which the launcher has since made an absolute path."""
    if path is None:
        return False
    if (snapshot := _HUB_SNAPSHOT.search(path)) and name == "{}/{}{}".format(*snapshot.groups()):
        return True
    return f"/{path}".endswith("/" + name.removeprefix("./").removesuffix("/"))
