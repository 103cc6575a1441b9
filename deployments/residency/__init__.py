"""Which adapters a replica keeps in its slots, in memory and on disk."""
