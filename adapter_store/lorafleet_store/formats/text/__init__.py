"""An adapter's own tokenizer, template, stop tokens and defaults. `own_text.py` is the way in."""
