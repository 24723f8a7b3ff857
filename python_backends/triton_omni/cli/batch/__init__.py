"""`triton-omni batch`: `lines` reads the file, `runner` sends its requests, and `folder` stores outputs."""
