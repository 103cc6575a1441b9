"""Kept only until _upload imports from _requests."""
from lorafleet._requests import encoding as encoding
