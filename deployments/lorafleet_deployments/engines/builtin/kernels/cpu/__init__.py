"""Float32 kernels for a CPU, compiled by Numba for the host's own vector width."""
