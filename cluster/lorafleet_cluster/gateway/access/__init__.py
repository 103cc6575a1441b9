"""Who may call what: authentication, model resolution, rate limits and usage metering."""
