"""An image span's pass through the transformer, after one or several contexts at once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from triton_omni.bagel.kernels import attend
from triton_omni.bagel.models import ImageModel
from triton_omni.bagel.transformer import Expert, Rotation, TokenGroup, run_layers
from triton_omni.kv.copies import upload


class Context:
    """A prefix's KV with room for one image span behind it, so that no pass copies the prefix."""

    def __init__(self, model: ImageModel, prefix: Sequence[Tensor], position: int, patches: int) -> None:
        self.position = position
        slots = sum(span.shape[3] for span in prefix)
        self.kv = model.markers.new_empty(model.config.transformer.kv_shape(slots + patches + 2))
        self.span_kv = self.kv[:, :, :, slots:]
        start = 0
        for span in prefix:
            self.kv[:, :, :, start : start + span.shape[3]] = span
            start += span.shape[3]


class _SpanAttention:
    """Some slots of the span. They see the whole context, the span included, so there is no mask."""

    def __init__(self, contexts: Sequence[Context], slots: slice) -> None:
        self._contexts, self._slots = contexts, slots

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        for context, own_keys, own_values in zip(self._contexts, keys, values, strict=True):
            context.span_kv[layer, 0, :, self._slots] = own_keys.transpose(0, 1)
            context.span_kv[layer, 1, :, self._slots] = own_values.transpose(0, 1)

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        pairs = zip(self._contexts, queries, strict=True)
        return torch.stack(
            [attend(own, context.kv[layer, 0], context.kv[layer, 1]) for context, own in pairs]
        )


class SpanPass:
    """The way of one image span through several contexts. It can be run any number of times."""

    def __init__(self, model: ImageModel, contexts: Sequence[Context]) -> None:
        self.contexts = contexts
        positions = upload(torch.tensor([[context.position] for context in contexts]), model.markers.device)
        self._rotation = Rotation(positions, model.config.transformer)
        ends = _SpanAttention(contexts, slice(0, None, contexts[0].span_kv.shape[3] - 1))
        markers = model.markers.expand(len(contexts), -1, -1)
        self._markers = TokenGroup(model.text_expert, markers, self._rotation, ends, kv_only=True)
        self._middle = _SpanAttention(contexts, slice(1, -1))

    def run(self, expert: Expert, patches: Tensor, *, kv_only: bool) -> Tensor | None:
        """Run `[1, patches, width]` through `expert`, between the markers, and fill each `span_kv`.

        Return the patches' final states, `[contexts, patches, width]`, unless `kv_only`.
        """
        alike = patches.expand(len(self.contexts), -1, -1)  # a view, so the first layer can project it once
        group = TokenGroup(expert, alike, self._rotation, self._middle, kv_only=kv_only)
        return run_layers([self._markers, group])[1]
