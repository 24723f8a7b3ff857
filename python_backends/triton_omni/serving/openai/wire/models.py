"""The ids that a client may give as `model`."""

from dataclasses import dataclass
from pathlib import Path

from triton_omni.api.errors import SetupError, quote
from triton_omni.api.request import Modality, RecipeName
from triton_omni.jobs.adapter_index import loaded_names, read_index
from triton_omni.serving.common.model_ids import (
    BAGEL,
    BENCHMARK,
    MODALITIES,
    listed_ids,
    means_the_model,
    spellings_of,
)
from triton_omni.serving.openai.wire.errors import ApiError
from triton_omni.settings import Settings
from triton_omni.settings.planned import PlannedSettings


@dataclass(frozen=True)
class Model:
    id: str
    modality: Modality | None = None  # of a chat, for clients that can choose a model and nothing else
    lora: str | None = None
    recipe: RecipeName | None = None

    @property
    def parent(self) -> str | None:
        """An adapter's base model, which is how vLLM marks an adapter in the list."""
        return BAGEL if self.lora else None


# lmms-eval can set no field but `model`. This one is not listed, as people who chat have no use for it.
_BENCHMARK = Model(BENCHMARK, recipe="benchmark")


def listed_models(settings: Settings) -> dict[str, Model]:
    ids = listed_ids(settings)
    if "" in ids:
        raise SetupError("served_model_name must not be empty")
    models = {name: Model(name, MODALITIES.get(name)) for name in ids}
    for name in _adapter_names(settings):
        if name in ids:
            raise SetupError(f"lora is named {quote(name)}, which is an id of the model itself; rename it")
        models[name] = Model(name, "image", lora=name)  # an adapter changes only pictures
    return models


def find_model(name: object, settings: Settings) -> Model:
    """Match exactly, as a name that is merely alike may be a mistyped adapter's."""
    models = listed_models(settings)
    if isinstance(name, str):
        spellings = spellings_of(name)
        for spelling in spellings:
            if spelling in models:
                return models[spelling]
        if _BENCHMARK.id in spellings:
            return _BENCHMARK
        if means_the_model(name, (), settings.model):
            return models[BAGEL]
    raise ApiError(
        404, "model_not_found", f"model is {quote(name)}: this server has {', '.join(models)}", "model"
    )


def _adapter_names(settings: Settings) -> list[str]:
    folder = settings.uploads_folder if isinstance(settings, PlannedSettings) else None
    at_start = (item.partition("=")[0].strip() for item in settings.lora)
    return loaded_names(at_start, read_index(Path(folder)) if folder else {})
