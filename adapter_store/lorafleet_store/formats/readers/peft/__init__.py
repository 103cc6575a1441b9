"""PEFT's layout, which most trainers share. `adapter.py` is the reader."""
