"""Turns what a tenant pushes into the canonical form, in a capped process per job."""
