"""Checks a parsed adapter against its base, and folds it into canonical updates."""
