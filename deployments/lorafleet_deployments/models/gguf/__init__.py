"""GGUF files, in which llama.cpp keeps models and adapters.

source.py          tells which files a base's `model` means
header.py          parses a file's settings and its table of tensors
model.py           opens a model's files as one, and checks each setting as it is read
folder.py          writes the folder of transformers' files that stands for a model
architectures.py   translates its settings into a config.json
tokenizer.py       builds its tokenizer
tensors.py         lists its tensors as transformers has them
names.py           llama.cpp's names for transformers' modules
blocks.py          unpacks each type of quantized block
"""

METHOD = "gguf"  # as a base's record names its quantization
