"""Base classes and helpers for models in Triton's Python backend."""
