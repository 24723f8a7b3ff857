"""Attention for many spans whose tokens lie in one unpadded row."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from triton_omni.bagel.layers.attention import attend

_QUERY_STEP, _KEY_STEP = 8, 40  # Views this close in size are padded into one batch.


@dataclass(frozen=True)
class View:
    """Some tokens of one expert, and the KV slots that they attend to. Causal tokens are the last slots."""

    tokens: Sequence[int]
    slots: Sequence[int]
    causal: bool


class SharedKv:
    """One layer's keys and values. Slots run through the experts in the order in which they write."""

    def __init__(self) -> None:
        self._layer = 0
        self._parts: list[Tensor] = []

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        if layer != self._layer:
            self._layer, self._parts = layer, []
        self._parts.append(torch.stack([keys, values], 1))

    def read(self) -> Tensor:
        """Return `[slots, key or value, heads, size]`."""
        return torch.cat(self._parts)


class _Bucket:
    def __init__(self, views: Sequence[View], heads_per_kv: int) -> None:
        self.tokens, self.real_tokens = _padded([view.tokens for view in views])
        self._slots, real_slots = _padded([view.slots for view in views])
        hidden_ahead = torch.tensor([len(view.tokens) - 1 if view.causal else 0 for view in views])
        seen = (real_slots.sum(1) - hidden_ahead)[:, None] + torch.arange(self.tokens.shape[1])
        mask = real_slots[:, None] & (torch.arange(self._slots.shape[1]) < seen[..., None])
        self._mask = mask.repeat(1, heads_per_kv, 1)[:, None]

    def attend(self, queries: Tensor, kv: Tensor) -> Tensor:
        keys, values = _gather(kv, self._slots).movedim(1, 3).unbind(1)
        return attend(_gather(queries, self.tokens), keys, values, self._mask).flatten(0, 1)


class ViewAttention:
    """One expert's `Attention`. Each of its tokens is in exactly one of `views`."""

    def __init__(self, kv: SharedKv, views: Sequence[View], heads_per_kv: int) -> None:
        alike: dict[tuple[int, int], list[View]] = defaultdict(list)
        for view in views:
            alike[len(view.tokens) // _QUERY_STEP, len(view.slots) // _KEY_STEP].append(view)
        self._kv = kv
        self._buckets = [_Bucket(members, heads_per_kv) for members in alike.values()]
        tokens = torch.cat([bucket.tokens.flatten() for bucket in self._buckets])
        real = torch.cat([bucket.real_tokens.flatten() for bucket in self._buckets])
        self._row_of_token = real.nonzero()[:, 0][tokens[real].argsort()]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self._kv.write(layer, keys, values)

    def flush(self, layer: int) -> None:
        pass

    def attend(self, layer: int, queries: Tensor) -> Tensor:
        kv = self._kv.read()
        rows = torch.cat([bucket.attend(queries, kv) for bucket in self._buckets])
        return rows.index_select(0, self._row_of_token)


def _padded(rows: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
    """Return the indices padded with 0, and a mask of those that are real."""
    longest = max(map(len, rows))
    indices = torch.tensor([[*row, *[-1] * (longest - len(row))] for row in rows])
    return indices.clamp(min=0), indices >= 0


def _gather(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.index_select(0, indices.flatten()).view(*indices.shape, *rows.shape[1:])
