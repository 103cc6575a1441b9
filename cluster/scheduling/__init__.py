"""Decisions as plain functions of a snapshot, with no Ray and no Redis."""
