"""Sends each answer to a replica, and streams its tokens back."""
