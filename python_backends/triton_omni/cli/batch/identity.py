"""Identifies the model that a server has now, to tell whether it made a stored output."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from triton_omni.api.errors import InvalidArgument, SetupError
from triton_omni.api.fingerprint import same_weights
from triton_omni.api.request import Request
from triton_omni.bagel.files.hub import open_checkpoint
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.client import Client
from triton_omni.pipeline.memory.fitting import precheck
from triton_omni.settings import Settings, parse_settings

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelIdentity:
    """Versions, engines and kernels change only the rounding, so they are not part of the identity."""

    weights: str  # the fingerprint, which covers the merged adapters too
    precision: str
    adapters: Mapping[str, str]  # each adapter's digest, by its name

    def made(self, info: Mapping[str, Any]) -> bool:
        fingerprint, lora = info.get("fingerprint", {}), info.get("lora")
        if fingerprint.get("dtype") != self.precision:
            return False
        if lora and _uses_adapter(info["request"]) and self.adapters.get(lora["name"]) != lora["digest"]:
            return False
        return same_weights(fingerprint["weights"], self.weights)

    def upgrade(self, outputs: Iterable[tuple[dict[str, Any], Mapping[str, Any] | None]]) -> None:
        """Extend each 16-digit fingerprint that matches these weights to the whole fingerprint.

        Two fine-tunes can share those digits, so matching files that the record's settings name come first.
        """
        weights_at, assumed = cache(_weights_at), 0
        for info, settings in outputs:
            stored = info.get("fingerprint", {}).get("weights")
            if stored != self.weights and same_weights(stored, self.weights):
                named = settings and weights_at(
                    settings["model"], settings["base_model"], *settings["merge_lora"]
                )
                info["fingerprint"]["weights"] = (
                    named if named and same_weights(stored, named) else self.weights
                )
                assumed += info["fingerprint"]["weights"] == self.weights
        if assumed:
            _log.warning(
                "%d outputs record only a sample of their weights, which these weights match; "
                "if you have edited the weights since, choose another --out",
                assumed,
            )


def read_model(settings: Settings) -> ModelIdentity:
    """Identify the model that a private server would load, without starting one."""
    checkpoint = open_checkpoint(settings, precheck(settings), quiet=True)
    Tokenizer(checkpoint)  # a broken tokenizer must fail before its fingerprint reaches any record
    adapters = {name: adapter.digest for name, adapter in checkpoint.adapters.items()}
    return ModelIdentity(checkpoint.fingerprint, settings.precision, adapters)


def ask_for_model(client: Client, requests: Iterable[Request]) -> ModelIdentity:
    """A server names its weights only in a response, so send it the cheapest possible requests."""
    fingerprint = client.generate("a", modality="text", max_tokens=1).info["fingerprint"]
    names = {request.lora for request in requests if _uses_adapter(dict(request))}
    adapters = {name: digest for name in sorted(names) if (digest := _ask_for_adapter(client, name))}
    return ModelIdentity(fingerprint["weights"], fingerprint["dtype"], adapters)


def _ask_for_adapter(client: Client, name: str) -> str | None:
    """Return the adapter's digest, or None if the server lacks it. Its lines then fail one by one."""
    with suppress(InvalidArgument):
        result = client.generate("a", lora=name, width=16, height=16, num_inference_steps=2)
        return str(result.info["lora"]["digest"])
    return None


def _uses_adapter(inputs: Mapping[str, Any]) -> bool:
    return bool(inputs["lora"] and inputs["lora_scale"] and inputs["modality"] != "text")


def _weights_at(model: str | None, base: str | None, *merged: str) -> str | None:
    with suppress(SetupError, OSError, RuntimeError):  # an unknown ~user raises RuntimeError
        if all(Path(text).expanduser().exists() for text in (model, base, *merged) if text):  # no download
            settings = parse_settings({"model": model, "base_model": base, "merge_lora": merged})
            return read_model(settings).weights
    return None
