"""`AutoTokenizer` reads the GGUF files that hf-exq can, and leaves the others to transformers."""

from unittest.mock import Mock

import pytest
from transformers import AutoTokenizer, pipeline
from transformers.models.auto import tokenization_auto

import hf_exq
from hf_exq.formats.errors import CheckpointError
from tests.loading.gguf_files import END, TEMPLATE, TOKENS, write_gguf
from tests.models import save_tokenizer


def test_every_way_of_naming_the_file_gives_its_tokenizer(tmp_path):
    write_gguf(path := tmp_path / "m.gguf")
    options = {"gguf_file": "m.gguf", "quantization_config": hf_exq.ExqConfig()}
    found = [
        AutoTokenizer.from_pretrained(tmp_path, gguf_file="m.gguf", padding_side="left"),
        AutoTokenizer.from_pretrained(path),
        pipeline("text-generation", str(tmp_path), **options).tokenizer,
    ]
    for tokenizer in found:
        assert tokenizer.encode("ab<|im_end|>") == [TOKENS.index("ab"), END] and tokenizer.eos_token_id == END
        assert (len(tokenizer), tokenizer.chat_template, tokenizer.name_or_path) == (len(TOKENS), TEMPLATE, str(path))
    assert found[0].padding_side == "left"
    save_tokenizer(tmp_path)
    assert "w5" in AutoTokenizer.from_pretrained(tmp_path).get_vocab()


def test_an_unknown_pre_tokenizer_is_refused_unless_the_model_may_be_for_transformers(tmp_path, caplog, monkeypatch):
    write_gguf(path := tmp_path / "m.gguf", metadata={"tokenizer.ggml.pre": "new"})
    monkeypatch.setattr(tokenization_auto, "cached_file", Mock(side_effect=LookupError("transformers opens it")))
    with pytest.raises(CheckpointError, match="pre-tokenizer 'new'"):
        AutoTokenizer.from_pretrained(path)
    with pytest.raises(LookupError, match="transformers opens it"):
        AutoTokenizer.from_pretrained(tmp_path, gguf_file="m.gguf")
    assert "transformers will read this tokenizer" in caplog.text
