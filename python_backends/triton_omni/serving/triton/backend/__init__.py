"""What our models need in order to live in Triton's Python backend."""
