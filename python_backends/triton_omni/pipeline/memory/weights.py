"""Counts the parameters of each part of the model from its config, as building the modules needs torch."""

from itertools import pairwise

from triton_omni.bagel.spec.config import BagelConfig, TransformerConfig, VaeConfig


def projections(config: TransformerConfig) -> int:
    """Count the weights of one layer's projections, which are what is quantised and offloaded."""
    return config.width * (2 * (config.heads + config.kv_heads) * config.head_size + 3 * config.mlp_width)


def projection_outputs(config: TransformerConfig) -> int:
    """Count the outputs of one layer's projections. When quantised, each output has a scale."""
    return _qkv(config) + 2 * config.width + 2 * config.mlp_width


def norms_and_biases(config: TransformerConfig) -> int:
    """Count all parameters of an expert but its projections' weights."""
    return config.layers * (_qkv(config) + 2 * config.width + 2 * config.head_size) + config.width


def vit(config: BagelConfig) -> int:
    """Count the parameters of the ViT and its connector."""
    own, width = config.vit, config.transformer.width
    layer = 4 * _dense(own.width, own.width) + 4 * own.width + _mlp(own.width, own.mlp_width, own.width)
    seeing = _dense(3 * own.patch**2, own.width) + own.layers * layer + 2 * own.width
    return seeing + _mlp(own.width, width, width) + own.grid**2 * (own.width + width)


def around_image_expert(config: BagelConfig) -> int:
    """Count the parameters that embed a latent, and that project the transformer's output back."""
    width = config.transformer.width
    latent = _dense(config.latent_size, width) + _dense(width, config.latent_size)
    return (config.latent_grid**2 + 2) * width + latent + _mlp(256, width, width)


def vae(config: VaeConfig) -> int:
    def blocks(widths: list[int], count: int) -> int:
        return sum(_residual(a, b) + (count - 1) * _residual(b, b) for a, b in pairwise([widths[0], *widths]))

    widths, (outer, inner) = list(config.widths), (config.widths[0], config.widths[-1])
    middle = 2 * _residual(inner, inner) + 2 * inner + 4 * _dense(inner, inner)
    encoder = _conv(3, outer) + blocks(widths, config.blocks) + 2 * inner + _conv(inner, 2 * config.channels)
    decoder = _conv(config.channels, inner) + blocks(widths[::-1], config.blocks + 1) + 2 * outer
    resampling = sum(_conv(width, width) for width in widths[:-1] + widths[1:])
    return encoder + decoder + _conv(outer, 3) + 2 * middle + resampling


def _qkv(config: TransformerConfig) -> int:
    return (config.heads + 2 * config.kv_heads) * config.head_size


def _dense(inputs: int, outputs: int) -> int:
    return (inputs + 1) * outputs


def _mlp(inputs: int, hidden: int, outputs: int) -> int:
    return _dense(inputs, hidden) + _dense(hidden, outputs)


def _conv(inputs: int, outputs: int) -> int:
    return _dense(9 * inputs, outputs)


def _residual(inputs: int, outputs: int) -> int:
    shortcut = 0 if inputs == outputs else _dense(inputs, outputs)
    return 2 * (inputs + outputs) + _conv(inputs, outputs) + _conv(outputs, outputs) + shortcut
