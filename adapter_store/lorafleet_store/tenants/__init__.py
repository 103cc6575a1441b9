"""Tenants, with their API keys, rate limits and metered usage."""
