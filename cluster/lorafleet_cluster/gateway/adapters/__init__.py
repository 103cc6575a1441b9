"""Pushing, pulling, releasing and warming adapters."""
