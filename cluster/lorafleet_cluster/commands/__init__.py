"""What the commands in `cli.py` do, and the smoke test that `helm test` runs."""
