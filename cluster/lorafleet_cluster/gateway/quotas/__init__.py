"""What a request may spend, and what it is billed."""
