"""What a layer is made of, and the kernels that compute it on each device."""
