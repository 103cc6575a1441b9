"""A model replica: one engine, the requests that it runs and the adapters that it caches."""
