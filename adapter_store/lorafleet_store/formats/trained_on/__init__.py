"""Whether an adapter was trained on the base that it is pushed to. `check.py` leads."""
