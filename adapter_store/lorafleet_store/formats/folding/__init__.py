"""From any reader's drafts to canonical updates: checked against the base, and exact."""
