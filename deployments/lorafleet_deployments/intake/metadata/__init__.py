"""Reads the files that trainers save beside an adapter's weights.

files.py          finds them, in the adapter's folder or one above it
text_format.py    reads the chat template, stop tokens and defaults, and calls `tokenizer.py`
tokenizer.py      loads the adapter's own tokenizer, if it differs from the base's
trainer_args.py   reads ms-swift's and LLaMA-Factory's record of the run
base_check.py     finds whether the adapter was trained on another base
"""
