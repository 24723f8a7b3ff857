"""bfloat16 weights that are widened to float32 at each product. Only many rows repay the widening."""

import threading

import torch
from torch import Tensor
from torch.nn import functional

from triton_omni.bagel.linear.packed import PlainLinear

_BLOCK_OUTPUTS = 512
_MOST_ROWS = 2048  # bounds the activations; beyond it the widening is too small a part to matter

_own = threading.local()  # in one process, both stages multiply by the text expert at once


def _widened(block: Tensor) -> Tensor:
    """Valid until the thread's next call. Fresh memory would have to be paged in every time."""
    if len(getattr(_own, "buffer", ())) < block.numel():
        with torch.inference_mode(False):  # or it could not be written outside that mode
            _own.buffer = torch.empty(block.numel(), dtype=torch.float32)
    buffer: Tensor = _own.buffer
    return buffer[: block.numel()].view(block.shape).copy_(block)


class WidenedLinear(PlainLinear):
    """Multiplies with PyTorch's BLAS, which is MKL on x86."""

    def most_rows(self, device: torch.device) -> int | None:
        return _MOST_ROWS

    def _multiply(self, x: Tensor) -> Tensor:
        wide, y = x.float(), x.new_empty(len(x), self.out_features)
        for start in range(0, self.out_features, _BLOCK_OUTPUTS):
            outputs = slice(start, start + _BLOCK_OUTPUTS)
            bias = None if self.bias is None else self.bias[outputs].float()
            y[:, outputs] = functional.linear(wide, _widened(self._packed[outputs]), bias)
        return y
