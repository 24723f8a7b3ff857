"""The TensorRT-LLM AR engine. Only `library` and `connector` import the library, and they decide nothing."""
