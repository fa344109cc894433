"""What puts `generate()` and `forward` on the engine."""
