"""Checkpoint dialects, to and from one packed-weight type."""
