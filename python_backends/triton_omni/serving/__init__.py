"""Everything about Triton: starting it, and the models that run in it."""
