"""The engine: one step for any mix of sequences, and the calls of transformers that run on it."""
