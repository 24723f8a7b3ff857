"""Recognises models that cannot be served, and tells the user what to do instead."""

import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from triton_omni.api.errors import SetupError, quote
from triton_omni.bagel.files.components import component_of
from triton_omni.bagel.files.other_formats import refuse_other_formats
from triton_omni.bagel.files.weight_files import VAE_FILE, Files, StoredTensor
from triton_omni.bagel.spec.config import read_json

# Each pattern matches the name of a tensor that only this format has.
_QUANTISED = {
    "bitsandbytes NF4": r"bitsandbytes__nf4$",
    "bitsandbytes INT8": r"\.SCB$",
    "bitsandbytes": r"\.(absmax|quant_map)$",
    "DFloat11": r"(encoded_exponent|sign_mantissa)$",
    "AutoRound, GPTQ or AWQ": r"\.(qweight|qzeros)$",
}
_ADAPTER = re.compile(r"[._](lora|hada|lokr)[._]|\.base_layer\.")
_ARCHITECTURES = {"neo_chat": "SenseNova-U1", "qwen2_5_vl": "Lance or Qwen2.5-VL"}


def refuse_by_files(model: Path, files: Files) -> None:
    """Refuse a model whose file names or config files show that it is unsupported."""
    refuse_other_formats(model, files)
    if not model.is_dir():
        if model.suffix.lower() == ".gguf":
            _refuse_quantised(model, "GGUF")
        if model.suffix != ".safetensors":
            raise SetupError(f"{model} is neither a folder nor a .safetensors file")
    folder = model if model.is_dir() else model.parent
    config, text_config = _config(folder / "config.json"), _config(folder / "llm_config.json")
    for kind in (str(each.get("model_type")) for each in (config, text_config)):
        if kind in _ARCHITECTURES:
            _refuse_architecture(model, _ARCHITECTURES[kind])
    if not model.is_dir():
        return
    if not files.safetensors_in(folder) - {VAE_FILE}:
        if files.glob(folder, "*.gguf"):
            _refuse_quantised(model, "GGUF")
        if "dfloat11_config" in config:
            _refuse_quantised(model, "DFloat11")
        if files.glob(folder, "Lance_*"):
            _refuse_architecture(model, "Lance")
    kind = str(config.get("model_type", "bagel"))
    if not text_config and kind != "qwen2" and "bagel" not in kind.lower():
        _refuse_architecture(model, quote(kind))


def refuse_by_tensors(model: Path, tensors: Mapping[str, StoredTensor]) -> None:
    """Refuse unused tensors that would change the result, such as adapters and quantisation scales."""
    unused = [name for name in tensors if not component_of(name)]
    if adapter := next(filter(_ADAPTER.search, unused), None):
        raise SetupError(
            f"{tensors[adapter].file} holds an adapter's tensors, such as {quote(adapter, 160)}; "
            "give it with --lora NAME=PATH or --merge-lora PATH, and the model that it adapts with --model"
        )
    for name, pattern in _QUANTISED.items():
        if any(re.search(pattern, tensor) for tensor in unused):
            _refuse_quantised(model, name)
    in_8_bits = any(
        each.dtype.startswith(("F8", "I8", "U8")) and component_of(name) for name, each in tensors.items()
    )
    if in_8_bits and (scale := next((name for name in unused if "scale" in name.lower()), None)):
        _refuse_quantised(model, f"scales, such as {quote(scale)}")
    if any("_mot_gen" in tensor for tensor in unused):
        _refuse_architecture(model, "SenseNova-U1")


def _config(path: Path) -> dict[str, Any]:
    with suppress(SetupError):  # early revisions of config.json are not JSON
        return read_json(path)
    return {}


def _refuse_quantised(path: Path, name: str) -> NoReturn:
    raise SetupError(
        f"{path} is quantised with {name}, which cannot be loaded; "
        "serve the original weights with --quantize int8 or fp8"
    )


def _refuse_architecture(path: Path, name: str) -> NoReturn:
    raise SetupError(f"{path} is a {name} model; only BAGEL's architecture can be served")
