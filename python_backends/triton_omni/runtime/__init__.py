"""Threads, files, signals, limits and metrics for every process. This package does not import torch."""
