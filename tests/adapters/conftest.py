import pytest

from hf_exq import ExqConfig
from tests.models import quantized_model, save_tokenizer


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    """A GPTQ checkpoint with grouped queries, and biases in its attention."""
    folder = tmp_path_factory.mktemp("base")
    quantized_model(options=ExqConfig(group_size=32, calibration=None), attention_bias=True).save_pretrained(folder)
    save_tokenizer(folder)
    return folder
