"""A checkpoint in the forms that TensorRT-LLM and TensorRT read."""
