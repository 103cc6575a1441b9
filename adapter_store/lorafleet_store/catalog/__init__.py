"""The catalog in Redis: pinned bases, and each tenant's adapters, versions and aliases."""
