"""BAGEL's maths and its checkpoint format, shared by both stages.

`spec` and `files` can be imported without torch, as the launcher and the coordinator need them.
"""
