"""Tokenizers, chat templates, generation configs, JSON schemas, and the sandbox."""
