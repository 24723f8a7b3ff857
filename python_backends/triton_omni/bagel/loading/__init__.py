"""Moves weights between a checkpoint's files and the modules."""
