"""An image span's pass through the transformer, after one or several contexts at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from triton_omni.bagel.layers.cache import CachedAttention, PagedRows, PageTable
from triton_omni.bagel.layers.kernels import PLAIN, Kernels, RotaryEmbedding
from triton_omni.bagel.linear.low_rank import ScaledAdapter
from triton_omni.bagel.model.models import ImageModel
from triton_omni.bagel.model.transformer import Expert, TokenGroup, run_layers
from triton_omni.bagel.spec.config import BLOCK_TOKENS, blocks_for
from triton_omni.device.copies import upload
from triton_omni.device.streams import ONE_STREAM, SecondStream

_ROUND_SLOTS = 1024  # a cache's size sets its strides, and cuDNN compiles again for each new stride


@dataclass(frozen=True, eq=False)
class BranchKv:
    """A prefix's KV with room for one image span behind it, so that no pass copies the prefix."""

    cache: Tensor  # shared with the job's other contexts, so that one kernel writes to them all
    slots: range  # in the cache, the span's included
    span: range
    position: int

    @property
    def patches(self) -> int:
        return len(self.span) - 2

    @property
    def span_kv(self) -> Tensor:
        return self.cache[:, :, :, self.span.start : self.span.stop]


def make_branch_kvs(
    model: ImageModel, prefixes: Sequence[tuple[Sequence[Tensor], int]], patches: int
) -> list[BranchKv]:
    """Make a context for each prefix. A prefix is given as the KV of its spans and its next position."""
    lengths = [sum(span.shape[3] for span in spans) + patches + 2 for spans, _ in prefixes]
    *starts, total = accumulate((blocks_for(length) * BLOCK_TOKENS for length in lengths), initial=0)
    total += -total % _ROUND_SLOTS
    cache, contexts = model.markers.new_empty(model.config.transformer.kv_shape(total)), []
    for (spans, position), start, length in zip(prefixes, starts, lengths, strict=True):
        slot = start
        for span in spans:
            cache[:, :, :, slot : slot + span.shape[3]] = span
            slot += span.shape[3]
        contexts.append(BranchKv(cache, range(start, start + length), range(slot, start + length), position))
    return contexts


class PatchAttention(CachedAttention):
    """Attention for the patches. They see the whole context and their own span, so there is no mask."""

    def __init__(self, contexts: Sequence[BranchKv], kernels: Kernels) -> None:
        self._kernels, cache = kernels, contexts[0].cache
        written = torch.cat([torch.arange(each.span.start + 1, each.span.stop - 1) for each in contexts])
        super().__init__(cache.unbind(), upload(written, cache.device))
        self._seen = [cache[:, :, :, each.slots.start : each.slots.stop].unbind(1) for each in contexts]

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        return self._kernels.span_attention(queries, [(k[layer], v[layer]) for k, v in self._seen])


def _marker_attention(contexts: Sequence[BranchKv], kernels: Kernels) -> PagedRows:
    """Attention for the markers. They are few tokens over a long context, so the decoding kernel suits."""
    cache, longest = contexts[0].cache, max(len(each.slots) for each in contexts)
    rows = [(end, len(c.slots), c.slots.start) for c in contexts for end in (c.span[0], c.span[-1])]
    written, lengths, starts = upload(torch.tensor(rows).T.contiguous(), cache.device)
    width = 1 << (blocks_for(longest) - 1).bit_length()  # plain attention may compile for each width
    blocks = starts[:, None] // BLOCK_TOKENS + torch.arange(width, device=cache.device)
    return PagedRows(cache.unbind(), written, PageTable(blocks, lengths), kernels.paged_attention)


class SpanPass:
    """Runs one image span through the transformer in several contexts. It can run any number of times."""

    def __init__(self, model: ImageModel, contexts: Sequence[BranchKv], *, kv_only: bool = False) -> None:
        """A `kv_only` pass runs only once, so it uses plain attention instead of compiling for its shape."""
        self._model, self.contexts, self._kv_only = model, contexts, kv_only
        positions = upload(torch.tensor([[context.position] for context in contexts]), model.markers.device)

        def rotation(tokens: int) -> RotaryEmbedding:
            return RotaryEmbedding(positions.expand(-1, tokens).flatten(), model.config.transformer)

        markers = model.markers.repeat(len(contexts), 1)
        ends = _marker_attention(contexts, model.text_expert.kernels)
        self._markers = TokenGroup(model.text_expert, markers, rotation(2), ends, kv_only=True)
        self._middle = self._patch_attention(PLAIN if kv_only else model.image_expert.kernels)
        self._rotation = rotation(len(self._middle.written) // len(contexts))

    def _patch_attention(self, kernels: Kernels) -> PatchAttention:
        return PatchAttention(self.contexts, kernels)

    def run(self, expert: Expert, patches: Tensor, lora: ScaledAdapter | None = None) -> Tensor | None:
        """Run `[1, patches, width]` through `expert`, between the markers, and fill each `span_kv`.

        Return the patches' velocities, `[contexts, patches, latent size]`, unless the pass is `kv_only`.
        """
        return self._run(expert, patches, lora, ONE_STREAM)

    def _run(
        self, expert: Expert, patches: Tensor, lora: ScaledAdapter | None, for_markers: SecondStream
    ) -> Tensor | None:
        alike = patches.expand(len(self.contexts), -1, -1)
        group = TokenGroup(
            expert, alike.flatten(0, 1), self._rotation, self._middle, kv_only=self._kv_only, lora=lora
        )
        hidden = run_layers([self._markers, group], for_markers)[1]
        return None if hidden is None else self._model.llm2vae(hidden.view(alike.shape))


class MakePass(Protocol):
    """Makes a `SpanPass`, which may be plain, split over ranks or replayed as a graph."""

    def __call__(
        self, model: ImageModel, contexts: Sequence[BranchKv], *, kv_only: bool = False
    ) -> SpanPass: ...
