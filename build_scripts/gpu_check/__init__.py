"""`make gpu-check` tests, serves and times the CUDA path on any GPU host, with no weights or network."""
