"""`triton-omni batch`: `lines` reads the file, `runner` sends it, and `folder` keeps a `model`'s outputs."""
