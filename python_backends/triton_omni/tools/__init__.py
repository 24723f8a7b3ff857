"""Measures and diagnoses a server."""
