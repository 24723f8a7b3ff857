"""Triton's models, OpenAI's routes, and their launcher."""
