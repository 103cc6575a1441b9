"""Deciding, apart from doing: no Ray, Redis or clock, so the simulator runs this very code."""
