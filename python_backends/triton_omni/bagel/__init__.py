"""BAGEL's maths and its checkpoint format, shared by both stages.

`config`, `checkpoint`, `hub`, `geometry` and `tokenizer` do not import torch.
"""
