"""Moves KV from the stage that computed it to the stages that read it. The stores do not import torch."""
