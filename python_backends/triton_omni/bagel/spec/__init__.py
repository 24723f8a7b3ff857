"""A model's sizes, and the picture sizes that follow from them. This package does not import torch."""
