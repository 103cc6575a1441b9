"""The built-in engine: transformers' model definitions, run on our own kernels."""
