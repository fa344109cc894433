"""A drop-in 4-bit backend for Hugging Face transformers."""
