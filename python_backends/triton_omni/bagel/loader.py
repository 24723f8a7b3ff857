"""Fill a model from a checkpoint. Models start on the meta device, so nothing can be left random."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from triton_omni.bagel.checkpoint import Checkpoint
from triton_omni.bagel.layers.kernels import PLAIN, Kernels
from triton_omni.bagel.layers.linear import Linear
from triton_omni.bagel.layers.tuning import tune
from triton_omni.bagel.models import ImageModel, TextModel
from triton_omni.bagel.tensor_names import sources
from triton_omni.bagel.tokenizer import Tokenizer
from triton_omni.bagel.transformer import Expert
from triton_omni.errors import SetupError

_Model = TypeVar("_Model", TextModel, ImageModel)

QUANTISED_PARTS = ("text_expert", "image_expert")
_IMAGE_PARTS = ("image_expert", "vit")  # only ever given a whole picture's rows
_FLOAT_TYPES = ("F32", "BF16", "F16")
_NAMED_AT_MOST = 8


def choose_device(name: str | None) -> torch.device:
    """The device called `name`; by default the GPU, if there is one."""
    device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    if device.type != "cuda":
        return device
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise SetupError(f"device {name} is not available: PyTorch {torch.__version__} sees {count} GPUs")
    return torch.device("cuda", device.index or 0)


def load(
    kind: type[_Model],
    checkpoint: Checkpoint,
    device: torch.device,
    dtype: torch.dtype,
    quantize: str | None = None,
    text_expert: Expert | None = None,
    kernels: Kernels = PLAIN,
) -> _Model:
    """Read only the tensors that `kind` holds, and tune it for inference. A `text_expert` is shared."""
    with torch.device("meta"):
        model = kind(checkpoint.config)
    wanted = sources(model)
    _check(checkpoint, {name: shape for parts in wanted.values() for name, shape in parts.items()})

    # A CPU's bfloat16 convolutions and group norms are slower than its float32 ones.
    vae_dtype = torch.float32 if device.type == "cpu" else dtype
    for prefix, module in model.named_modules():
        if text_expert and prefix.startswith("text_expert"):
            continue
        if isinstance(module, Expert):
            module.kernels = kernels
        own = [name for name, _ in module.named_parameters(recurse=False)]
        for attribute in own:
            name = f"{prefix}.{attribute}".lstrip(".")
            parts = [_read(checkpoint, stored, device) for stored in wanted[name]]
            if name == "markers":
                markers = Tokenizer(checkpoint).markers
                parts = [parts[0][[markers.image_start, markers.image_end]]]
            # cat copies, which frees the model from the file's mapping.
            value = torch.cat(parts).to(device, vae_dtype if name.startswith("vae.") else dtype)
            setattr(module, attribute, nn.Parameter(value, requires_grad=False))
        if isinstance(module, Linear):  # at once, so that only one weight is ever held twice
            own_format = quantize if prefix.startswith(QUANTISED_PARTS) else None
            tune(module, own_format, "image" if prefix.startswith(_IMAGE_PARTS) else "text")
    model.text_expert = text_expert or model.text_expert
    return model.eval()


def load_part(checkpoint: Checkpoint, path: str, dtype: torch.dtype) -> nn.Module:
    """Read one module of `ImageModel`, such as `vae.decoder`, to the CPU. It is not tuned."""
    with torch.device("meta"):
        model = ImageModel(checkpoint.config)
    part, everything = model.get_submodule(path), sources(model)
    wanted = {name: everything[f"{path}.{name}"] for name, _ in part.named_parameters()}
    _check(checkpoint, {name: shape for parts in wanted.values() for name, shape in parts.items()})
    weights = {
        name: torch.cat([_read(checkpoint, stored, torch.device("cpu")) for stored in parts]).to(dtype)
        for name, parts in wanted.items()
    }
    part.load_state_dict(weights, assign=True)
    return part.requires_grad_(False).eval()


def _read(checkpoint: Checkpoint, name: str, device: torch.device) -> Tensor:
    if device.type == "meta":
        return torch.empty(checkpoint.tensors[name].shape, device=device)
    return checkpoint.read(name)


def _check(checkpoint: Checkpoint, shapes: dict[str, tuple[int, ...]]) -> None:
    faults = []
    for name, shape in shapes.items():
        stored = checkpoint.tensors.get(name)
        if stored is None:
            faults.append(f"{name} is missing")
        elif stored.shape != shape:
            faults.append(f"{name} has shape {list(stored.shape)}, not {list(shape)}")
        elif stored.dtype not in _FLOAT_TYPES:
            faults.append(f"{name} is {stored.dtype}, not one of {', '.join(_FLOAT_TYPES)}")
    if faults:
        more = f"; and {len(faults) - _NAMED_AT_MOST} more" if len(faults) > _NAMED_AT_MOST else ""
        raise SetupError(f"{checkpoint.folder}: {'; '.join(faults[:_NAMED_AT_MOST])}{more}")
