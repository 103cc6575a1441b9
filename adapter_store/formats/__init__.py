"""Readers of the formats that people save adapters in, and the one form they all become."""
