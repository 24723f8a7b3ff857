"""The building blocks of a transformer layer, and the kernels that compute them on each device."""
