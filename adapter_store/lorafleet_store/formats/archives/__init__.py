"""Unpacks a pushed zip or tar, at a bounded cost and without trusting its names."""
