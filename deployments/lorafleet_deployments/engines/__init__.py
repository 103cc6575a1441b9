"""Inference engines, which turn token ids into token ids behind `protocol.Engine`.

`registry` lists the two engines, `builtin` and `vllm`. Nothing outside this package knows which one
is running. Both use `checks` for their inputs, `grammar` for JSON schemas and `base` for outputs.
`builtin_sizing` and `vllm.sizing` estimate a replica's `memory` before it starts.
"""
