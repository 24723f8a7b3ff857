"""Starts Triton, watches it and stops it."""
