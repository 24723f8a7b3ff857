"""Fills a model from a checkpoint. Models start on the meta device, so no weight can be left random."""

from collections.abc import Iterator, Mapping
from typing import TypeVar

import torch
from torch import nn

from triton_omni.api.errors import SetupError
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.components import component_of
from triton_omni.bagel.files.model_tensors import refuse_unused
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.bagel.files.weight_files import FLOAT_TYPES
from triton_omni.bagel.layers.kernels import PLAIN, Kernels
from triton_omni.bagel.linear import Linear
from triton_omni.bagel.linear.tuning import tune
from triton_omni.bagel.loading.tensor_names import sources, stored_shapes
from triton_omni.bagel.model.models import ImageModel, TextModel
from triton_omni.bagel.model.offload import OffloadedExpert, offload_between_calls
from triton_omni.bagel.model.transformer import Expert, Layer
from triton_omni.bagel.spec.config import Shapes
from triton_omni.device.driver import refuse_unusable_gpu
from triton_omni.settings import Settings

_Model = TypeVar("_Model", TextModel, ImageModel)

QUANTISED_PARTS = ("text_expert", "image_expert")
_IMAGE_PARTS = ("image_expert", "vit")  # these always get all rows of a picture at once
_NAMED_AT_MOST = 8


def choose_device(name: str | None) -> torch.device:
    """Return the device called `name`. The default is the GPU, if there is one."""
    if name != "cpu" and not torch.cuda.is_available():
        refuse_unusable_gpu(torch.__version__, torch.version.cuda)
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
    offload: bool = False,
) -> _Model:
    """Read only the tensors that `kind` holds, and tune it for inference. A `text_expert` is shared.

    With `offload`, each layer of the image expert leaves the device before the next is read.
    """
    with torch.device("meta"):
        model = kind(checkpoint.config)
        offloaded = OffloadedExpert(checkpoint.config.transformer, device) if offload else None
    if offloaded:
        model.image_expert = offloaded
    wanted = sources(kind, checkpoint.config)
    check_tensors(checkpoint, wanted)

    # A CPU's bfloat16 convolutions and group norms are slower than its float32 ones.
    vae_dtype = torch.float32 if device.type == "cpu" else dtype
    for prefix, module in _children_first(model):
        if text_expert and prefix.startswith("text_expert"):
            continue
        if isinstance(module, Expert):
            module.kernels = kernels
        for attribute, _ in list(module.named_parameters(recurse=False)):
            name = f"{prefix}.{attribute}".lstrip(".")
            parts = [checkpoint.read(stored) for stored in wanted[name]]
            if name == "markers":
                markers = Tokenizer(checkpoint).markers
                parts = [parts[0][[markers.image_start, markers.image_end]]]
            # `cat` makes a copy, so the model does not keep the file mapped.
            value = torch.cat(parts).to(device, vae_dtype if name.startswith("vae.") else dtype)
            setattr(module, attribute, nn.Parameter(value, requires_grad=False))
            del parts, value
        if isinstance(module, Linear):  # tuning copies the weight, so each is tuned before the next is read
            own_format = quantize if prefix.startswith(QUANTISED_PARTS) else None
            tune(module, own_format, "image" if prefix.startswith(_IMAGE_PARTS) else "text")
        if offloaded and isinstance(module, Layer) and prefix.startswith("image_expert"):
            offloaded.offload(module)
        if offload and prefix == "vit" and device.type == "cuda":  # on a CPU it is in host memory already
            offload_between_calls(module)
    model.text_expert = text_expert or model.text_expert
    return model.eval()


def _children_first(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    for name, child in module.named_children():
        yield from _children_first(child, f"{prefix}.{name}".lstrip("."))
    yield prefix, module


def load_part(checkpoint: Checkpoint, path: str, dtype: torch.dtype) -> nn.Module:
    """Read one module of `ImageModel`, such as `vae.decoder`, to the CPU. It is not tuned."""
    with torch.device("meta"):
        part = ImageModel(checkpoint.config).get_submodule(path)
    everything = sources(ImageModel, checkpoint.config)
    wanted = {name: everything[f"{path}.{name}"] for name, _ in part.named_parameters()}
    check_tensors(checkpoint, wanted)
    weights = {name: torch.cat(list(map(checkpoint.read, parts))).to(dtype) for name, parts in wanted.items()}
    part.load_state_dict(weights, assign=True)
    return part.requires_grad_(False).eval()


def check_weights(checkpoint: Checkpoint, settings: Settings) -> None:
    """Check the tensors of all stages on this host now, as the first stage may take minutes to load."""
    if settings.runs("ar"):
        check_tensors(checkpoint, sources(TextModel, checkpoint.config))
    if settings.runs("dit"):
        check_tensors(checkpoint, sources(ImageModel, checkpoint.config))


def check_tensors(checkpoint: Checkpoint, wanted: Mapping[str, Shapes]) -> None:
    """Raise unless the checkpoint has all tensors in `wanted`, a result of `sources`, and none to spare."""
    faults = {}
    for name, shape in (each for parts in wanted.values() for each in parts.items()):
        stored = checkpoint.tensors.get(name)
        if stored is None:
            faults[name] = "is missing"
        elif stored.shape != shape:
            faults[name] = f"has shape {list(stored.shape)}, not {list(shape)}"
        elif stored.dtype not in FLOAT_TYPES:
            faults[name] = f"is {stored.dtype}, not one of {', '.join(FLOAT_TYPES)}"
    if not faults:  # opening the checkpoint has refused the names that fit no model of any size
        used = stored_shapes(checkpoint.config)
        refuse_unused(
            [each for name, each in checkpoint.tensors.items() if component_of(name) and name not in used]
        )
        return
    part = component_of(first := next(iter(faults)))
    files = [tensor.file for name, tensor in checkpoint.tensors.items() if component_of(name) == part]
    if not files:
        raise SetupError(f"{checkpoint.path} has no {part}; give --base-model, to supply it")
    named = [f"{name} {fault}" for name, fault in faults.items()][:_NAMED_AT_MOST]
    if len(faults) > len(named):
        named.append(f"and {len(faults) - len(named)} more")
    if first not in checkpoint.tensors:
        named.append(f"it has only some tensors of the {part}, and --base-model supplies only whole parts")
    raise SetupError(f"{files[0].parent}: {'; '.join(named)}")  # this folder may be the base model's
