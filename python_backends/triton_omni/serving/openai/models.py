"""The ids that a client may give as `model`."""

from dataclasses import dataclass

from triton_omni.api.errors import SetupError, quote
from triton_omni.runtime.settings import Settings
from triton_omni.serving.openai.errors import ApiError

_BAGEL, _BAGEL_IMAGE = "bagel", "bagel-image"


@dataclass(frozen=True)
class Model:
    id: str
    draws: bool = False  # in chat too, for clients that can choose a model but not send `modalities`
    lora: str | None = None

    @property
    def parent(self) -> str | None:
        """As vLLM marks an adapter."""
        return _BAGEL if self.lora else None


def listed_models(settings: Settings) -> dict[str, Model]:
    ids = (_BAGEL, _BAGEL_IMAGE, *settings.served_model_name)
    if "" in ids:
        raise SetupError("served_model_name must not be empty")
    models = {name: Model(name, draws=name == _BAGEL_IMAGE) for name in ids}
    for name in (item.partition("=")[0].strip() for item in settings.lora):
        if name in ids:
            raise SetupError(f"lora is named {quote(name)}, which is an id of the model itself; rename it")
        models[name] = Model(name, draws=True, lora=name)  # an adapter changes only pictures
    return models


def find_model(name: object, settings: Settings) -> Model:
    """vLLM-Omni's clients name the checkpoint's Hugging Face id or its folder."""
    models = listed_models(settings)
    if isinstance(name, str):
        if name in models:
            return models[name]
        # As a gateway may pass it on. `Bagel-Anime` must not lose its adapter by passing for `bagel`.
        path = f"/{name.strip().lower()}"
        if alike := [model for model in models.values() if path.endswith(f"/{model.id.lower()}")]:
            return max(alike, key=lambda model: len(model.id))
        if _BAGEL in path:
            return models[_BAGEL]
    raise ApiError(
        404, "model_not_found", f"model is {quote(name)}: this server has {', '.join(models)}", "model"
    )
