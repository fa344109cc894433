"""Saves a model as one GGUF file."""
