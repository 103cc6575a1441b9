"""What is known about base models.

files.py          finds, downloads and fingerprints a model's files
config.py         reads its configuration, and how it is quantized
file_hashes.py    remembers the hashes of files that have not changed
describe.py       builds its record (modules, tokenizer, defaults), and imports torch to do so
shape.py          has the dimensions that decide its memory, and imports torch too
quantized.py      the one form of every checkpoint's quantized weights
stored.py         a tensor as its files hold it, plain or quantized
checkpoint.py     lists those tensors, for the built-in engine and for intake
bitsandbytes.py   reads bitsandbytes' 4-bit weights
mxfp4.py          reads gpt-oss's experts
gguf/             reads GGUF files
weights.py        reads single tensors of it, for intake
families.py       the table of model families
rotary_layout.py  reorders query and key rows as other programs have them
module_names.py   matches the names that trainers give its modules

`lorafleet_deployments/pinning.py` pins a base in the catalog at its first start.
"""
