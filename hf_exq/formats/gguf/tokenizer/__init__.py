"""A GGUF file's tokenizer, chat templates and generation settings, read and written."""

from hf_exq.formats.gguf.tokenizer.generation import read_generation_config
from hf_exq.formats.gguf.tokenizer.reading import read_tokenizer
from hf_exq.formats.gguf.tokenizer.writing import write_tokenizer

__all__ = ["read_generation_config", "read_tokenizer", "write_tokenizer"]
