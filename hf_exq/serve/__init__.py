"""The OpenAI-compatible server behind `hf-exq serve`."""
