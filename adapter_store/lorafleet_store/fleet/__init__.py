"""The state that a running fleet's processes share: placement, load, starts and activity."""
