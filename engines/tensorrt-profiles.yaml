# The heights and widths, in pixels of the picture, that each TensorRT plan is built for.
# They are rounded to the part's step and capped at the largest size that the model has positions for.
#
# These cover every size of BAGEL-7B-MoT. With a narrower range, the DiT stage keeps that part's
# PyTorch weights as well, and uses them for the sizes outside the range.
vae_encoder: {smallest: 16, usual: 1024, largest: 1024}
vae_decoder: {smallest: 16, usual: 1024, largest: 1024}
vit: {smallest: 14, usual: 980, largest: 980}
