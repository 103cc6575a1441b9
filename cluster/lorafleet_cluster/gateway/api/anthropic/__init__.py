"""Anthropic's Messages API: parses its requests, and renders its replies."""
