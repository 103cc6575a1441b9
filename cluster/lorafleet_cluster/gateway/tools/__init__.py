"""Tool calls and JSON output."""
