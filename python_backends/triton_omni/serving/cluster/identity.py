"""What a coordinator and a stage must agree on before they work together."""

from collections.abc import Mapping

from triton_omni import __version__
from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.errors import quote
from triton_omni.serving.wire import PROTOCOL
from triton_omni.settings import Settings


def identity(stage: str, checkpoint: Checkpoint, settings: Settings) -> dict[str, str]:
    common = {"version": __version__, "weights": checkpoint.fingerprint, "dtype": settings.precision}
    common["protocol"] = str(PROTOCOL)
    if stage != "ar":
        return common
    # The coordinator reports the engine in every answer, and plans for the pool.
    context = checkpoint.config.transformer.context
    longest = min(context, settings.pool_tokens(context))
    return {**common, "ar_engine": settings.ar_engine, "kv_cache_tokens, up to the context": str(longest)}


def mismatch(stage: Mapping[str, str], front: Mapping[str, str]) -> str | None:
    differences = [
        f"{name} ({quote(value)} on the stage, {quote(front.get(name))} on the front)"
        for name, value in stage.items()
        if front.get(name) != value
    ]
    return f"they differ in {' and '.join(differences)}" if differences else None
