"""The mixers. Each file has a part, how it is read from transformers' module, and how inference runs it."""
