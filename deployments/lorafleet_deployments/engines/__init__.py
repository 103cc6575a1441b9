"""Engines turn token ids into token ids. Only this package knows which one is running."""
