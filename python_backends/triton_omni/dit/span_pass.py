"""An image span's pass through the transformer, after one or several contexts at once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from triton_omni.bagel.config import BLOCK_TOKENS, blocks_for
from triton_omni.bagel.layers.cache import CachedAttention, PagedRows, PageTable
from triton_omni.bagel.layers.kernels import PLAIN, Kernels
from triton_omni.bagel.layers.rotary import Rotation
from triton_omni.bagel.models import ImageModel
from triton_omni.bagel.transformer import Expert, TokenGroup, run_layers
from triton_omni.kv.copies import upload

_ROUND_SLOTS = 1024  # a cache's size is in its strides, and cuDNN makes a plan for each new stride


@dataclass(frozen=True, eq=False)
class Context:
    """A prefix's KV with room for one image span behind it, so that no pass copies the prefix."""

    cache: Tensor  # shared with the job's other contexts, so that one kernel writes to them all
    slots: range  # in the cache, the span's included
    span: range
    position: int

    @property
    def span_kv(self) -> Tensor:
        return self.cache[:, :, :, self.span.start : self.span.stop]


def make_contexts(
    model: ImageModel, prefixes: Sequence[tuple[Sequence[Tensor], int]], patches: int
) -> list[Context]:
    """One for each prefix, which is the KV of its spans and its next position."""
    lengths = [sum(span.shape[3] for span in spans) + patches + 2 for spans, _ in prefixes]
    *starts, total = accumulate((blocks_for(length) * BLOCK_TOKENS for length in lengths), initial=0)
    total += -total % _ROUND_SLOTS
    cache, contexts = model.markers.new_empty(model.config.transformer.kv_shape(total)), []
    for (spans, position), start, length in zip(prefixes, starts, lengths, strict=True):
        slot = start
        for span in spans:
            cache[:, :, :, slot : slot + span.shape[3]] = span
            slot += span.shape[3]
        contexts.append(Context(cache, range(start, start + length), range(slot, start + length), position))
    return contexts


class _Patches(CachedAttention):
    """They see the whole context, the span included, so there is no mask."""

    def __init__(self, contexts: Sequence[Context], kernels: Kernels) -> None:
        self._kernels, cache = kernels, contexts[0].cache
        written = torch.cat([torch.arange(each.span.start + 1, each.span.stop - 1) for each in contexts])
        super().__init__(cache.unbind(), upload(written, cache.device))
        self._seen = [cache[:, :, :, each.slots.start : each.slots.stop].unbind(1) for each in contexts]

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        return self._kernels.span_attention(queries, [(k[layer], v[layer]) for k, v in self._seen])


def _marker_attention(contexts: Sequence[Context], kernels: Kernels) -> PagedRows:
    """They see the same. So few tokens over a long context are the work of a decoding step."""
    cache, longest = contexts[0].cache, max(len(each.slots) for each in contexts)
    rows = [(end, len(c.slots), c.slots.start) for c in contexts for end in (c.span[0], c.span[-1])]
    written, lengths, starts = upload(torch.tensor(rows).T.contiguous(), cache.device)
    width = 1 << (blocks_for(longest) - 1).bit_length()  # few shapes, as plain attention may plan for each
    blocks = starts[:, None] // BLOCK_TOKENS + torch.arange(width, device=cache.device)
    return PagedRows(cache.unbind(), written, PageTable(blocks, lengths), kernels.paged_attention)


class SpanPass:
    """The way of one image span through several of a job's contexts. It can be run any number of times."""

    def __init__(self, model: ImageModel, contexts: Sequence[Context], *, once: bool = False) -> None:
        """A pass that runs only `once` would not repay the plan that fused attention makes for its shape."""
        self.contexts = contexts
        positions = upload(torch.tensor([[context.position] for context in contexts]), model.markers.device)

        def rotation(tokens: int) -> Rotation:
            return Rotation(positions.expand(-1, tokens).flatten(), model.config.transformer)

        markers = model.markers.repeat(len(contexts), 1)
        ends = _marker_attention(contexts, model.text_expert.kernels)
        self._markers = TokenGroup(model.text_expert, markers, rotation(2), ends, kv_only=True)
        self._rotation = rotation(len(contexts[0].span) - 2)
        self._middle = _Patches(contexts, PLAIN if once else model.image_expert.kernels)

    def run(self, expert: Expert, patches: Tensor, *, kv_only: bool) -> Tensor | None:
        """Run `[1, patches, width]` through `expert`, between the markers, and fill each `span_kv`.

        Return the patches' final states, `[contexts, patches, width]`, unless `kv_only`.
        """
        alike = patches.expand(len(self.contexts), -1, -1)
        group = TokenGroup(expert, alike.flatten(0, 1), self._rotation, self._middle, kv_only=kv_only)
        hidden = run_layers([self._markers, group])[1]
        return None if hidden is None else hidden.view(alike.shape)
