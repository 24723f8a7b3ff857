"""Training of the bundled miniature BAGEL."""
