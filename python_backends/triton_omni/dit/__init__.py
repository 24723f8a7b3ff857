"""The diffusion stage: image spans, denoising and VAE decoding."""
