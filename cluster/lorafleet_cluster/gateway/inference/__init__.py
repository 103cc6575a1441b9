"""The path of a generation request, from a parsed request to events. Start at `pipeline.py`."""
