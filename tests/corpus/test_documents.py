import numpy as np
import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from hf_exq import ExqConfig
from hf_exq.corpus.tokens import token_stream

CHAT = [{"role": "user", "content": "w5 w6"}, {"role": "assistant", "content": "w7"}]
TEMPLATE = "w1 {% for turn in messages %}w3 {{ turn.content }} {% endfor %}{{ 'w4' if add_generation_prompt }}"
OF_PARTS = "w1 {% for turn in messages %}w3 {% for part in turn.content %}{{ part.text }}{% endfor %} {% endfor %}"


class Column:
    """Like a dataset's, it is no `Sequence`."""

    def __init__(self, values, repeats=1):
        self.values, self.repeats = values, repeats

    def __len__(self):
        return len(self.values) * self.repeats

    def __getitem__(self, index):
        return self.values[range(len(self))[index] % len(self.values)]


class Table(Column):
    """Like a DataFrame, it iterates over its columns' names."""

    columns = ("text",)


@pytest.mark.parametrize("container", [tuple, np.array, Column, lambda texts: [{"text": text} for text in texts]])
def test_any_sequence_of_texts_equals_the_list(container):
    options = ExqConfig(calibration=container(["one", "", "two"]))
    assert options == ExqConfig(calibration=["one", "two"]) and set(map(type, options.calibration)) == {str}


def test_what_a_dataset_adds_to_a_chat_is_taken_off():
    padded = [{"role": "user", "content": [{"type": "text", "text": "w5 w6"}], "tool_calls": None}, CHAT[1]]
    assert ExqConfig(calibration=Column([np.array(padded), None, float("nan"), []])).calibration == [CHAT]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (Table(["text"]), "one column"), ({"train": ["a"]}, "one column"), ({"a"}, "sequence"), (b"ab", "sequence"),
        (CHAT, r"calibration\[0\] has no column.*list of its own"), (["a", 5], r"calibration\[1\] must be"),
        (Column(["w" * 1000], 10**12), "too much text"),
    ],
)  # fmt: skip
def test_other_things_are_refused(given, message):
    with pytest.raises(ValueError, match=message):
        ExqConfig(calibration=given)


@pytest.fixture
def tokenizer(dense_folder):
    tokenizer = AutoTokenizer.from_pretrained(dense_folder, bos_token="w1")
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("w1 $A", special_tokens=[("w1", 1)])
    return tokenizer


@pytest.mark.parametrize("template", [TEMPLATE, OF_PARTS], ids=["strings", "parts"])
def test_a_chat_goes_through_the_template_and_gets_one_start_token(tokenizer, template):
    tokenizer.chat_template = template
    assert token_stream([CHAT, "w8", CHAT[:1]], tokenizer) == ([1], [3, 5, 6, 3, 7, 1, 8, 1, 3, 5, 6])
    assert tokenizer.chat_template == template


def test_a_missing_or_refusing_template_is_named(tokenizer):
    with pytest.raises(ValueError, match="has no chat template"):
        token_stream([CHAT], tokenizer)
    tokenizer.chat_template = "{{ raise_exception('Ask first') if messages[0].role != 'user' }}"
    with pytest.raises(ValueError, match=r"refuses chat 2 \(Ask first\)"):
        token_stream([CHAT, CHAT[1:]], tokenizer)
