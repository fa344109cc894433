"""Dense weights to the packed-weight type."""
