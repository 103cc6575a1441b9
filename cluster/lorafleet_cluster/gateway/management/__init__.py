"""Management verbs: plain functions with their permission checks, for any transport to mount."""
