"""Weighted sums of adapters: mixed for a request, or merged into a version."""
