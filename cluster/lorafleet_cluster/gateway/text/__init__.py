"""Prompts to token ids, and an engine's tokens to answers."""
