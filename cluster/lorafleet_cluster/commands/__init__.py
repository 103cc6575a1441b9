"""The implementations of the commands in `cli.py`, and the smoke test that `helm test` runs."""
