"""The two halves of BAGEL that the stages hold. They overlap in the text expert."""

import math

import torch
from torch import Tensor, nn

from triton_omni.bagel.linear import Linear
from triton_omni.bagel.model.patches import PositionTable
from triton_omni.bagel.model.transformer import Expert
from triton_omni.bagel.model.vae import Vae
from triton_omni.bagel.model.vit import Vit
from triton_omni.bagel.spec.config import BagelConfig

_TIME_FREQUENCIES = 128


def _embedding(rows: int, width: int) -> nn.Embedding:
    # nn.Embedding's own initialiser takes a second to import on the meta device.
    return nn.Embedding(rows, width, _weight=torch.zeros(rows, width))


class TextModel(nn.Module):
    """The weights of the AR stage."""

    def __init__(self, config: BagelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = _embedding(config.transformer.vocabulary, config.transformer.width)
        self.text_expert = Expert(config.transformer)
        self.lm_head = Linear(config.transformer.width, config.transformer.vocabulary, bias=False)


class ImageModel(nn.Module):
    """The weights of the DiT stage. Of the token embeddings, it has only the two image markers."""

    def __init__(self, config: BagelConfig) -> None:
        super().__init__()
        self.config = config
        width = config.transformer.width
        self.markers = nn.Parameter(torch.zeros(2, width))  # image start, image end
        self.text_expert = Expert(config.transformer)
        self.image_expert = Expert(config.transformer)
        self.vit = Vit(config.vit, width)
        self.vae = Vae(config.vae)
        self.vae2llm = Linear(config.latent_size, width)
        self.llm2vae = Linear(width, config.latent_size)
        self.latent_positions = PositionTable(config.latent_grid, width)
        self.time_mlp = nn.Sequential(Linear(2 * _TIME_FREQUENCIES, width), nn.SiLU(), Linear(width, width))

    def embed_latent(self, patches: Tensor, time: Tensor, rows: int) -> Tensor:
        """Embed `[batch, patches, latent size]`, `rows` patches high, at `time`, `[batch]` in [0, 1]."""
        return self.embed_patches(patches, time, self.latent_positions(rows, patches.shape[1] // rows))

    def embed_patches(self, patches: Tensor, time: Tensor, places: Tensor) -> Tensor:
        """Like `embed_latent`, but with `places` already looked up in `latent_positions`."""
        dtype = self.markers.dtype
        steps = torch.arange(_TIME_FREQUENCIES, device=time.device)
        angles = time[:, None, None] * torch.exp(-math.log(10_000) * steps / _TIME_FREQUENCIES)
        timing = self.time_mlp(torch.cat([angles.cos(), angles.sin()], -1).to(dtype))
        embeddings: Tensor = self.vae2llm(patches.to(dtype)) + timing + places
        return embeddings
