"""The control plane: configuration, the gateway, scheduling, and the commands that run a fleet."""
