"""An adapter's tensors: the canonical file, and mixes and merges of such files."""
