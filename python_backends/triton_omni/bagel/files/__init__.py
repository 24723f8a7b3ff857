"""Finds and checks checkpoints, adapters and tokenizers without loading a weight."""
