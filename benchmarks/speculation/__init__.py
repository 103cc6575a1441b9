"""What speculation gains where answers copy from their prompts, and what it costs elsewhere."""
