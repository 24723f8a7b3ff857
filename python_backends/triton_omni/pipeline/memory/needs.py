"""The memory that each stage will need, calculated from the model's sizes. No weight is read."""

from dataclasses import dataclass

from triton_omni.ar.trtllm.limits import Limits
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.spec.config import BagelConfig
from triton_omni.dit.scheduler import HELD_TOKENS, started_spans
from triton_omni.pipeline.memory import weights
from triton_omni.settings.planned import PlannedSettings

_RESIDENT_TOKENS = 1 << 15  # the default for KV that stays on the device: 1.9 GB, or three 1024² sources
_BRANCHES = 3
_PROMPT_TOKENS = 768  # allowed for an edit's prompt and the rounding of its cache
_LIVE_VAE_TENSORS = 3  # a residual block's input, its norm, and the activation or the result
_WORKSPACE_TENSORS = 2  # cuDNN rearranges a convolution's input and its output
_OFFLOAD_SLOTS = 2
_INT32_ROWS = 4096  # the rows that an int8 projection computes at a time


@dataclass(frozen=True)
class StageMemory:
    """The bytes that one stage needs on its device."""

    stage: str
    device: str
    weights: int
    kv: int  # the AR stage's pool; the DiT stage's resident spans and one edit at the largest size
    activations: int
    at_start: int  # the part of those three that is allocated before any request
    more_under_load: int = 0

    @property
    def total(self) -> int:
        return self.weights + self.kv + self.activations


def amount(size: float) -> str:
    unit, name = (1e9, "GB") if size >= 1e9 else (1e6, "MB") if size >= 1e6 else (1e3, "kB")
    return f"{size / unit:.1f} {name}"


def resident_tokens(settings: PlannedSettings) -> int:
    if settings.resident_tokens is not None:
        return settings.resident_tokens
    # A user who shrinks the AR pool is short of memory, so this default shrinks with it.
    return min(_RESIDENT_TOKENS, settings.kv_cache_tokens or _RESIDENT_TOKENS)


def held_tokens(settings: PlannedSettings) -> int:
    return settings.held_tokens or HELD_TOKENS


def graph_tokens(settings: PlannedSettings, device: str) -> int:
    """Count the patches, over all branches, of the largest denoising step that replays as a CUDA graph."""
    needs_the_host = settings.offload or settings.dit_parallel > 1  # both need the host in every layer
    possible = settings.cuda_graphs and device != "cpu" and not needs_the_host
    return (settings.graph_tokens or 0) if possible else 0


def step_tokens(config: BagelConfig) -> int:
    """Count the patches, over all branches, of the largest denoising step."""
    return _BRANCHES * config.latent_grid**2


def source_tokens(config: BagelConfig) -> int:
    """Count the tokens of the largest source image: its VAE span and its ViT span, with their markers."""
    return config.latent_grid**2 + config.vit.grid**2 + 4


def edit_tokens(config: BagelConfig) -> int:
    """Count the largest edit's tokens over all branches. One branch lacks the source, and one the prompt."""
    return step_tokens(config) + (_BRANCHES - 1) * (source_tokens(config) + _PROMPT_TOKENS)


def pinned_bytes(config: BagelConfig, settings: PlannedSettings) -> int:
    """Return the host memory that offloading pins. torch rounds each buffer up to a power of two."""
    layer, vit = _layer_weights(config, settings), weights.vit(config) * settings.value_bytes
    return (config.transformer.layers << (layer - 1).bit_length()) + (1 << (vit - 1).bit_length())


def adapter_bytes(checkpoint: Checkpoint, settings: PlannedSettings) -> int:
    """Return the bytes of the switchable adapters, which stay on the device even with offloading."""
    return settings.value_bytes * sum(adapter.parameters for adapter in checkpoint.adapters.values())


def ar_need(config: BagelConfig, settings: PlannedSettings, device: str) -> StageMemory:
    sizes = config.transformer
    own = _expert(config, settings) + 2 * sizes.vocabulary * sizes.width * settings.value_bytes
    tokens = settings.pool_tokens(sizes.context)
    pool = sizes.kv_bytes(tokens, settings.value_bytes)
    at_start = own if device == "cpu" else own + pool  # a CPU's pages are taken only as they are written
    loading = tokens  # a prefix is on a GPU twice while it loads, and all in the pool may load at once
    if settings.ar_engine == "pytorch":
        activations = _layer_activations(config, settings, min(settings.max_batch_tokens, tokens))
    else:  # TensorRT-LLM runs a whole prompt in one step, and runs the longest one as it starts
        each = (2 * sizes.mlp_width + 4 * sizes.width) * settings.value_bytes
        activations = min(sizes.context, tokens) * each
        at_start += activations
        loading = Limits.of(settings, sizes).uploaded_tokens
    most = 0 if device == "cpu" else sizes.kv_bytes(loading, settings.value_bytes)
    one = min(most, sizes.kv_bytes(source_tokens(config), settings.value_bytes))
    return StageMemory("AR", device, own, pool, activations + one, at_start, most - one)


def dit_need(
    config: BagelConfig, settings: PlannedSettings, device: str, *, shared: bool = False, adapters: int = 0
) -> StageMemory:
    """The weights of a `shared` text expert count for the AR stage. `adapters` is the bytes of `--lora`."""
    adapters += settings.max_adapter_bytes or 0
    vae_item = 4 if device == "cpu" else settings.value_bytes
    own = (1 if shared else 2) * _expert(config, settings) + adapters
    own += weights.around_image_expert(config) * settings.value_bytes + weights.vae(config.vae) * vae_item
    vit = weights.vit(config) * settings.value_bytes
    layers, layer = config.transformer.layers, _layer_weights(config, settings)
    slots = min(_OFFLOAD_SLOTS, layers) * layer if settings.offload else 0
    own += vit + slots
    seeing = config.vit.grid**2 * (2 * config.vit.mlp_width + 8 * config.vit.width) * settings.value_bytes
    if settings.offload and device != "cpu":
        own -= vit + layers * layer
        seeing += vit  # it is on the device only during a call

    def kv_bytes(tokens: int) -> int:
        return config.transformer.kv_bytes(tokens, settings.value_bytes)

    patches, edit = config.latent_grid**2, edit_tokens(config)
    embedded = 2 * patches * config.transformer.width * settings.value_bytes  # the latent, and its positions
    denoising = _layer_activations(config, settings, step_tokens(config), adapters > 0) + embedded
    widest = max(config.vae.widths[:2]) * config.largest_side**2 * vae_item
    decoding = _LIVE_VAE_TENSORS * widest + embedded
    if device != "cpu":
        decoding += _WORKSPACE_TENSORS * widest - slots  # the offloading slots are freed for the VAE
    activations = max(denoising, decoding, seeing)  # a preview runs the VAE beside its KV
    graphs = _layer_activations(config, settings, graph_tokens(settings, device), adapters > 0)
    crowd = min(held_tokens(settings), settings.max_image_requests * edit)
    # During its copy, each started image span holds one more span: the previous one, or itself.
    copying = started_spans(held_tokens(settings)) * (max(patches, config.vit.grid**2) + 2)
    more = kv_bytes(max(crowd - edit, 0) + copying)
    # Resident spans fill up even if edits come one by one.
    kv = kv_bytes(edit + resident_tokens(settings))
    return StageMemory("DiT", device, own, kv, activations + graphs, own, more)


def _layer_weights(config: BagelConfig, settings: PlannedSettings) -> int:
    return weights.projections(config.transformer) * (1 if settings.quantize else settings.value_bytes)


def _expert(config: BagelConfig, settings: PlannedSettings) -> int:
    sizes = config.transformer
    scales = 4 * weights.projection_outputs(sizes) if settings.quantize else 0
    rest = weights.norms_and_biases(sizes) * settings.value_bytes
    return sizes.layers * (_layer_weights(config, settings) + scales) + rest


def _layer_activations(
    config: BagelConfig, settings: PlannedSettings, tokens: int, adapted: bool = False
) -> int:
    """Return a layer's peak bytes, in the MLP: gate, up, their product, and the rows around them."""
    sizes, item = config.transformer, settings.value_bytes
    inner, around = tokens * 3 * item, 5
    if settings.quantize and (adapted or settings.kernels == "plain"):
        # Gate and up are then scaled in float32 and rounded, which a fused kernel spares them.
        rows, product = (min(tokens, _INT32_ROWS), 4) if settings.quantize == "int8" else (tokens, item)
        inner, around = max(inner, rows * 2 * (product + 4 + item)), 8
    return inner * sizes.mlp_width + tokens * around * item * sizes.width
