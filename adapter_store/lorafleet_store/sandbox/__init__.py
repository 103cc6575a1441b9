"""Runs a tenant's chat template and tokenizer, which are code, in a process that can be killed."""
