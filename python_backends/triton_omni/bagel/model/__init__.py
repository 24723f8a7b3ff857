"""BAGEL as PyTorch modules."""
