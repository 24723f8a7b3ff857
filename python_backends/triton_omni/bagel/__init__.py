"""BAGEL's maths and its checkpoint format, shared by both stages.

`hub`, `geometry`, `tokenizer` and all that they import do not import torch.
"""
