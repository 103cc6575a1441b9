"""Who may call what: authentication, model resolution, rate limits and usage metering.

- `auth` turns an API key into a caller, and revokes running calls.
- `resolver` turns the model in a request into a base, an adapter's version or a mix.
- `cache` keeps those lookups off Redis, and answers them during an outage.
- `rate_limits` enforces tenants' quotas of requests, tokens and concurrency.
- `metering` sends billed usage to the ledger.
"""
