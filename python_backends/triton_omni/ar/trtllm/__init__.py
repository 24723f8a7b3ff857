"""The TensorRT-LLM AR engine. Only `client` and `connector` import the library, and they decide nothing."""
