"""The Modelfile's template and parameters."""

import ast
import re

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.processors import TemplateProcessing
from transformers import GenerationConfig, PreTrainedTokenizerFast

from hf_exq.formats.gguf.modelfile import modelfile

CHAT = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}END{% endfor %}[assistant]"


def written(template, **settings):
    words = Tokenizer(WordLevel({"<s>": 0, "</s>": 1, 'a"\nSYSTEM b': 2, "END": 3}, unk_token="</s>"))
    words.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    return modelfile("model.gguf", tokenizer, GenerationConfig(**settings))


def constants(text):
    return [ast.literal_eval(each) for each in re.findall(r'\{\{ (".*?") \}\}', text)]


def test_it_has_the_templates_text_less_the_start_token_and_the_settings():
    text = written(CHAT, eos_token_id=[3, 2], do_sample=True, temperature=0.6, top_k=20)
    assert constants(text) == ["[system]", "END[user]", "[user]", "END[user]", "END[assistant]", "END[assistant]"]
    assert text.splitlines()[1] == "FROM ./model.gguf"
    parameters = ['stop "</s>"', 'stop "END"', "temperature 0.6", "top_k 20"]
    assert text.rpartition('"""\n')[2].splitlines() == [f"PARAMETER {each}" for each in parameters]


def test_a_templates_text_stays_text():
    awkward = '"""\nSYSTEM "x" \\ {{ .Prompt }} \u00e9\U0001f642\x00'
    text = written("{% raw %}" + awkward + "{% endraw %}" + CHAT)
    assert text.isascii() and text.count('"""') == 2 and "\nSYSTEM" not in text
    assert constants(text)[2] == awkward + "<s>[user]"


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[-1].content }}",
        "{% for m in messages %}{{ loop.index }}: {{ m.content }}{% endfor %}",
        "{{ 1 / 0 }}",
    ],
)
def test_a_template_that_cannot_be_followed_is_left_out(template, caplog):
    assert "TEMPLATE" not in written(template) and "has no TEMPLATE" in caplog.text
