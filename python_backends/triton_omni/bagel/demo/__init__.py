"""The bundled miniature BAGEL."""

from pathlib import Path

CHECKPOINT = Path(__file__).resolve().parent / "checkpoint"

NOTICE = (
    "This is the bundled demo model, a toy that knows only red, green, blue and yellow circles, squares "
    "and triangles at 64x64. For the real model, pass --model ByteDance-Seed/BAGEL-7B-MoT"
)
