"""Carries a fleet's durable records from one Redis to another, through a file."""
