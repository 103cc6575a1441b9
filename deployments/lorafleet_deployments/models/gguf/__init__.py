"""GGUF files, in which llama.cpp keeps models and adapters.

header.py      parses a file's settings and its table of tensors
blocks.py      unpacks each type of quantized block
"""
