"""`make gpu-check`: proves and times the CUDA path on any GPU host, with no Triton server and no weights."""
