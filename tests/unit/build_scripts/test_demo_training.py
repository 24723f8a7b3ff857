import torch

from build_scripts.demo_training.attention import SharedKv, View, ViewAttention
from triton_omni.bagel.layers.attention import attend, causal_mask


def test_padded_attention_equals_attending_span_by_span():
    generator = torch.Generator().manual_seed(0)
    queries, keys, values = (torch.randn(60, heads, 8, generator=generator) for heads in (2, 1, 1))
    views = [
        View(range(3), range(3), causal=True),
        View(range(3, 8), range(8), causal=True),
        View([8, 59], [0, 1, 2, 8, 59], causal=False),
        View(range(9, 59), [0, 1, 2, *range(9, 59)], causal=False),
    ]
    attention = ViewAttention(SharedKv(), views, heads_per_kv=2)
    attention.write(0, keys, values)
    attended = attention.attend(0, queries)

    for view in views:
        tokens, slots = list(view.tokens), list(view.slots)
        mask = causal_mask(len(tokens), len(slots), 2, queries) if view.causal else None
        expected = attend(queries[tokens], keys[slots].transpose(0, 1), values[slots].transpose(0, 1), mask)
        torch.testing.assert_close(attended[tokens], expected)
