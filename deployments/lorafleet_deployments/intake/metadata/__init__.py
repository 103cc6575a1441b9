"""Reads the files that trainers save beside the weights: tokenizer, template and configs."""
