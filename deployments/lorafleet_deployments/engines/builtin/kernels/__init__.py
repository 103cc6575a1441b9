"""The arithmetic that the engine does not leave to transformers."""
