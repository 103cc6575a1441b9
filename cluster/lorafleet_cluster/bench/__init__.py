"""A load test for any OpenAI-style server, shared by `lorafleet bench` and benchmarks/."""
