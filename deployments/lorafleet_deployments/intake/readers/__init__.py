"""One reader for each program that saves adapters. Each returns a `ParsedAdapter`.

peft.py         PEFT, and the trainers that save in its layout; `peft_config.py` reads its config
mlx.py          MLX-LM
torchtune.py    torchtune's own files
gguf.py         llama.cpp
litert.py       LiteRT

They share these:

tensor_files.py   tells a file's type, and opens safetensors, .npz and (`torch_pickle.py`) pickles
config.py         validates the settings that give the scale
layout.py         the numbers of layers, and the order of rotary rows

`../convert.py` chooses the reader. `models/families.py` says which bases each one reads for.
"""
