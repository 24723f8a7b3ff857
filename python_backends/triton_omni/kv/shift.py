"""Keys for an engine whose rotary position is always the cache slot.

An image fills many slots and takes one position. Attention sees only differences of positions, so moving
every key of a prefix on by `slots - positions` lets such an engine continue it. New keys are moved back.
"""

import torch
from torch import Tensor

from triton_omni.bagel.config import TransformerConfig
from triton_omni.kv.ticket import Prefix, next_position, slot_count


def key_shift(prefix: Prefix) -> int:
    return slot_count(prefix) - next_position(prefix)


def shift_keys(keys: Tensor, shift: int, config: TransformerConfig) -> Tensor:
    """Move rotated keys, `[..., head size]`, `shift` positions on. The result is rounded only once."""
    if shift == 0:
        return keys
    exponents = torch.arange(0, config.head_size, 2) / config.head_size
    angles = shift * (1.0 / config.rope_theta**exponents).double()  # thousands of radians need the digits
    cos, sin = (part.to(keys.device, torch.float32) for part in (angles.cos(), angles.sin()))
    low, high = keys.float().chunk(2, -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(keys.dtype)
