"""Each layer of the VAE and the ViT as ONNX nodes.

The nodes are written by hand, not traced. TensorRT computes in exactly the graph's types, so the graph must
say where bfloat16 is too coarse. Tracing would also tie the result to a version of torch.
"""

from functools import singledispatch

import torch
from torch import nn

from triton_omni.bagel.model import vae, vit
from triton_omni.bagel.model.patches import PositionTable
from triton_omni.export.onnx_writer import GraphWriter


@singledispatch
def emit(module: nn.Module, graph: GraphWriter, x: str) -> str:
    """Add `module(x)` to the graph. The batch size is 1."""
    raise NotImplementedError(f"{type(module).__name__} has no ONNX form")


@emit.register
def _sequence(module: nn.Sequential, graph: GraphWriter, x: str) -> str:
    return _chain(graph, x, *module)


@emit.register
def _identity(module: nn.Identity, graph: GraphWriter, x: str) -> str:
    return x


@emit.register
def _silu(module: nn.SiLU, graph: GraphWriter, x: str) -> str:
    return graph.node("Mul", x, graph.node("Sigmoid", x))


@emit.register
def _linear(module: nn.Linear, graph: GraphWriter, x: str) -> str:
    product = graph.node("MatMul", x, graph.weight(module.weight.T))
    return graph.node("Add", product, graph.weight(module.bias))


@emit.register
def _convolution(module: nn.Conv2d, graph: GraphWriter, x: str) -> str:
    assert module.bias is not None
    weights = graph.weight(module.weight), graph.weight(module.bias)
    return graph.node("Conv", x, *weights, strides=module.stride, pads=2 * module.padding)


@emit.register
def _pad(module: nn.ZeroPad2d, graph: GraphWriter, x: str) -> str:
    left, right, top, bottom = module.padding
    return graph.node("Pad", x, graph.integers(0, 0, top, left, 0, 0, bottom, right))


@emit.register
def _upsample(module: nn.Upsample, graph: GraphWriter, x: str) -> str:
    assert isinstance(module.scale_factor, float)
    scales = graph.floats(1, 1, module.scale_factor, module.scale_factor)
    rule = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.node("Resize", x, "", scales, **rule)


@emit.register
def _group_norm(module: nn.GroupNorm, graph: GraphWriter, x: str) -> str:
    groups = module.num_groups
    ones, zeros = graph.weight(torch.ones(groups)), graph.weight(torch.zeros(groups))
    grouped = graph.reshape(graph.widen(x), 1, groups, -1)
    normed = graph.node("InstanceNormalization", grouped, ones, zeros, epsilon=module.eps)
    normed = graph.node("Reshape", normed, graph.node("Shape", x))
    scale, shift = (graph.weight(weight.float().view(1, -1, 1, 1)) for weight in (module.weight, module.bias))
    return graph.narrow(graph.node("Add", graph.node("Mul", normed, scale), shift))


@emit.register
def _layer_norm(module: nn.LayerNorm, graph: GraphWriter, x: str) -> str:
    weights = graph.weight(module.weight.float()), graph.weight(module.bias.float())
    return graph.narrow(graph.node("LayerNormalization", graph.widen(x), *weights, epsilon=module.eps))


@emit.register
def _residual(module: vae._Residual, graph: GraphWriter, x: str) -> str:
    y = _chain(graph, x, module.norm1, nn.SiLU(), module.conv1, module.norm2, nn.SiLU(), module.conv2)
    return graph.node("Add", emit(module.nin_shortcut, graph, x), y)


@emit.register
def _vae_attention(module: vae._SelfAttention, graph: GraphWriter, x: str) -> str:
    """Attend in float32. A head this wide gets no fused kernel, so bfloat16 would round its scores."""
    normed, width = emit(module.norm, graph, x), module.q.out_channels
    queries, keys, values = (
        graph.reshape(graph.widen(emit(project, graph, normed)), 1, width, -1)
        for project in (module.q, module.k, module.v)
    )
    queries = graph.node("Mul", _transpose(graph, queries, 0, 2, 1), graph.floats(width**-0.5))
    attended = _transpose(graph, _attend(graph, queries, keys, _transpose(graph, values, 0, 2, 1)), 0, 2, 1)
    attended = graph.node("Reshape", graph.narrow(attended), graph.node("Shape", x))
    return graph.node("Add", x, emit(module.proj_out, graph, attended))


@emit.register
def _mlp(module: vit._Mlp, graph: GraphWriter, x: str) -> str:
    return emit(module.fc2, graph, graph.node("Gelu", emit(module.fc1, graph, x), approximate="tanh"))


@emit.register
def _vit_layer(module: vit._Layer, graph: GraphWriter, x: str) -> str:
    normed, width = emit(module.layer_norm1, graph, x), module.q_proj.out_features
    size = width // module.heads

    def heads(project: nn.Module, *order: int) -> str:
        split = graph.reshape(emit(project, graph, normed), 1, -1, module.heads, size)
        return _transpose(graph, split, *order)

    queries = graph.node("Mul", heads(module.q_proj, 0, 2, 1, 3), graph.narrow(graph.floats(size**-0.5)))
    attended = _attend(graph, queries, heads(module.k_proj, 0, 2, 3, 1), heads(module.v_proj, 0, 2, 1, 3))
    attended = graph.reshape(_transpose(graph, attended, 0, 2, 1, 3), 1, -1, width)
    x = graph.node("Add", x, emit(module.out_proj, graph, attended))
    return graph.node("Add", x, _chain(graph, x, module.layer_norm2, module.mlp))


@emit.register
def _vit(module: vit.Vit, graph: GraphWriter, x: str) -> str:
    # Cutting patches and projecting them is one strided convolution.
    embedding, patch = module.patch_embedding, module.patch
    kernel = embedding.weight.view(-1, patch, patch, 3).permute(0, 3, 1, 2)
    x = graph.node("Conv", x, graph.weight(kernel), graph.weight(embedding.bias), strides=[patch, patch])
    grid = graph.node("Gather", graph.node("Shape", x), graph.integers(2, 3))

    def add_positions(tokens: str, table: PositionTable) -> str:
        square = graph.weight(table.weight.view(table.side, table.side, -1))
        corner = graph.node("Slice", square, graph.integers(0, 0), grid, graph.integers(0, 1))
        return graph.node("Add", tokens, graph.reshape(corner, 1, -1, table.weight.shape[1]))

    x = _transpose(graph, graph.reshape(x, 1, embedding.out_features, -1), 0, 2, 1)
    x = add_positions(x, module.position_embedding)
    x = _chain(graph, x, module.layers, module.post_layernorm, module.connector)
    return add_positions(x, module.token_positions)


def _chain(graph: GraphWriter, x: str, *modules: nn.Module) -> str:
    for module in modules:
        x = emit(module, graph, x)
    return x


def _transpose(graph: GraphWriter, x: str, *order: int) -> str:
    return graph.node("Transpose", x, perm=order)


def _attend(graph: GraphWriter, scaled_queries: str, transposed_keys: str, values: str) -> str:
    scores = graph.node("MatMul", scaled_queries, transposed_keys)
    return graph.node("MatMul", graph.node("Softmax", scores, axis=-1), values)
