"""TensorRT plans of the VAE and the ViT: building them, and running them in the DiT stage."""
