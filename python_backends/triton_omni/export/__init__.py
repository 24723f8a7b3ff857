"""Exports a checkpoint in the formats that TensorRT-LLM and TensorRT read."""
