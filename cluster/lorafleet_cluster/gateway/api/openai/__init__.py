"""OpenAI's API: parses its request bodies, and renders its responses."""
