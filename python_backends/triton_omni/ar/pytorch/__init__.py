"""The PyTorch AR engine: `scheduler` decides, `runner` computes, and `engine` connects the two."""
