"""OpenAI's Responses API, without stored state: parses its requests, and renders its replies."""
