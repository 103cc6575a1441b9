"""Base models: their files, their description and their weights, and the table of families."""
