"""Fused versions of `kernels`, in the Triton kernel language. Only this package imports the `triton` wheel.

A kernel is specialised on the model's sizes and never on a request's, so all are compiled at start.
"""

from triton_omni.bagel.layers.fused.attention import paged_attention, span_attention
from triton_omni.bagel.layers.fused.interpreter import thread_safe
from triton_omni.bagel.layers.fused.norm import add_norm
from triton_omni.bagel.layers.fused.rope import rope_write
from triton_omni.bagel.layers.fused.rows import quantise
from triton_omni.bagel.layers.fused.swiglu import swiglu
from triton_omni.bagel.layers.kernels import Kernels

FUSED = Kernels(
    thread_safe(add_norm),
    thread_safe(rope_write),
    thread_safe(swiglu),
    thread_safe(quantise),
    thread_safe(paged_attention),
    thread_safe(span_attention),
)
