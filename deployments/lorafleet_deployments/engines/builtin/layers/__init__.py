"""Stand-ins for the parts of a transformers model that adapters change or our kernels run."""
