"""GGUF files: the container, its block types, and the names and settings of each family."""
