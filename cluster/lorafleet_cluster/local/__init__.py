"""A whole fleet on this machine: its own Redis and Ray, on loopback."""
