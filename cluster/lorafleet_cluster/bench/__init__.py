"""Measures any OpenAI-style server. `lorafleet bench` and the benchmarks share it."""
