import pytest

from hf_exq import ExqConfig
from tests.adapters.files import save_adapter
from tests.models import load, quantized_model, save_tokenizer


@pytest.fixture(scope="session")
def base_folder(tmp_path_factory):
    """A GPTQ checkpoint with grouped queries, and biases in its attention."""
    folder = tmp_path_factory.mktemp("base")
    quantized_model(options=ExqConfig(group_size=32, calibration=None), attention_bias=True).save_pretrained(folder)
    save_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def adapter(base_folder, tmp_path_factory):
    """A folder, and the logits that it should give."""
    folder = tmp_path_factory.mktemp("adapter")
    return folder, save_adapter(load(base_folder), folder)
