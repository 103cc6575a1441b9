"""The engine's arithmetic: an `interface`, its `reference`, and `cpu` and `cuda` kernels."""
