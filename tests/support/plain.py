"""BAGEL's transformer as one plain pass over a whole sequence, with a full mask and no cache.

It reads the checkpoint's tensors by name and shares no code with the stages' transformer, planner or cache.
It borrows only the image embedders, which the reference cases check.
"""

from dataclasses import dataclass

import numpy as np
import torch
from safetensors.torch import load_file
from torch.nn import functional

from triton_omni.api.images import Size, resize
from triton_omni.bagel.files.checkpoint import Checkpoint
from triton_omni.bagel.files.tokenizer import Tokenizer
from triton_omni.bagel.loading.loader import load
from triton_omni.bagel.model.models import ImageModel
from triton_omni.bagel.model.patches import patchify
from triton_omni.bagel.spec.geometry import fit_for_vae, fit_for_vit


@dataclass
class Span:
    embeddings: torch.Tensor
    kind: str  # text, vit or vae


class PlainBagel:
    def __init__(self, folder):
        checkpoint = Checkpoint(folder)
        self.config, self.tokenizer = checkpoint.config, Tokenizer(checkpoint)
        self.weights = {name: value.float() for name, value in load_file(folder / "ema.safetensors").items()}
        self.embedders = load(ImageModel, checkpoint, torch.device("cpu"), torch.float32)

    def ids(self, ids):
        return Span(self.weights["language_model.model.embed_tokens.weight"][list(ids)], "text")

    def text(self, text, from_the_model=False):
        encode = self.tokenizer.encode_with_markers if from_the_model else self.tokenizer.encode
        return self.ids([self.tokenizer.markers.text_start, *encode(text), self.tokenizer.markers.text_end])

    def source(self, image, generator=None):
        """An image's VAE span, if there is a generator, and its ViT span."""
        image = resize(image, fit_for_vae(Size(*image.size), self.config))
        seen = _pixels(resize(image, fit_for_vit(Size(*image.size), self.config)))
        spans = [self._framed(self.embedders.vit(seen)[0], "vit")]
        if generator:
            noise = torch.randn(1, 16, image.height // 8, image.width // 8, generator=generator)
            latent = patchify(self.embedders.vae.encode(_pixels(image), noise), 2)[0]
            spans.insert(0, self._latent(latent, 0.0, image.height // 16))
        return spans

    def logits(self, context, ids):
        return self.weights["language_model.lm_head.weight"] @ self._forward([*context, self.ids(ids)])[-1]

    def greedy(self, context, count, prefix=""):
        ids = [self.tokenizer.markers.text_start, *self.tokenizer.encode(prefix)]
        for _ in range(count):
            ids.append(int(self.logits(context, ids).argmax()))
        return ids[-count:]

    def velocity(self, context, latent, rows, time=1.0):
        hidden = self._forward([*context, self._latent(latent, time, rows)])[-len(latent) - 1 : -1]
        return functional.linear(hidden, self.weights["llm2vae.weight"], self.weights["llm2vae.bias"])

    def _latent(self, latent, time, rows):
        return self._framed(self.embedders.embed_latent(latent[None], torch.tensor([time]), rows)[0], "vae")

    def _framed(self, patches, kind):
        start, end = self.ids(self.tokenizer.markers[2:]).embeddings.split(1)
        return Span(torch.cat([start, patches, end]), kind)

    def _forward(self, spans):
        config, x = self.config.transformer, torch.cat([span.embeddings for span in spans])
        positions, drawn, visible = [], [], torch.ones(len(x), len(x), dtype=torch.bool).tril()
        for span in spans:
            start, count, position = len(positions), len(span.embeddings), max(positions, default=-1) + 1
            positions += range(position, position + count) if span.kind == "text" else [position] * count
            drawn += [span.kind == "vae" and 0 < index < count - 1 for index in range(count)]
            visible[start : start + count, start : start + count] |= span.kind != "text"

        def routed(name, apply, x):
            text, image = (apply(x, f"language_model.model.{name.format(s)}") for s in ("", "_moe_gen"))
            return torch.where(torch.tensor(drawn).view(-1, *[1] * (x.ndim - 1)), image, text)

        def linear(x, name):
            return functional.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

        def norm(x, name):
            return functional.rms_norm(x, x.shape[-1:], self.weights[f"{name}.weight"], config.norm_eps)

        def mlp(x, name):
            gate, up = linear(x, f"{name}.gate_proj"), linear(x, f"{name}.up_proj")
            return linear(functional.silu(gate) * up, f"{name}.down_proj")

        def rotated(x):
            frequencies = config.rope_theta ** (-torch.arange(0, config.head_size, 2) / config.head_size)
            turned = torch.complex(*x.chunk(2, -1)) * torch.exp(
                1j * torch.tensor(positions)[:, None, None] * frequencies
            )
            return torch.cat([turned.real, turned.imag], -1)

        for layer in (f"layers.{index}." for index in range(config.layers)):
            normed = routed(layer + "input_layernorm{}", norm, x)
            q, k, v = (
                routed(layer + f"self_attn.{part}_proj{{}}", linear, normed).view(
                    len(x), -1, config.head_size
                )
                for part in "qkv"
            )
            q = rotated(routed(layer + "self_attn.q_norm{}", norm, q))
            k = rotated(routed(layer + "self_attn.k_norm{}", norm, k))
            k, v = (y.repeat_interleave(config.heads // config.kv_heads, 1) for y in (k, v))
            scores = torch.einsum("qhd,khd->hqk", q, k) / config.head_size**0.5
            attended = torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)
            x = x + routed(layer + "self_attn.o_proj{}", linear, attended.flatten(1))
            x = x + routed(layer + "mlp{}", mlp, routed(layer + "post_attention_layernorm{}", norm, x))
        return routed("norm{}", norm, x)


def _pixels(image):
    return torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 127.5 - 1
