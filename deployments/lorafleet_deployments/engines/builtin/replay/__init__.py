"""Runs a model's step from a recording, since Python would take longer than a small step's work."""
