"""The reasons for the PEFT patches still hold: a dense model, which they leave alone, shows each one."""

import inspect

import pytest
import torch
from peft import PeftModel, prepare_model_for_kbit_training
from peft.tuners.lora import Linear
from peft.utils import save_and_load

from hf_exq import QuantLinear  # noqa: F401  installs the patches
from tests.adapters.cases import add
from tests.models import dense_model, logits, relative_error


@pytest.mark.parametrize(
    ("caller", "name"),
    [
        (save_and_load.set_peft_model_state_dict, "_find_mismatched_keys"),
        (save_and_load.get_peft_model_state_dict, "get_embedding_layer_name"),
        (Linear.__init__, "update_layer"),
        (Linear.merge, "weight"),
    ],
)
def test_peft_still_goes_through_what_is_wrapped(caller, name):
    assert name in inspect.unwrap(caller).__code__.co_names


def test_preparing_for_training_still_reads_the_flag():
    assert "hqq_quantized" in prepare_model_for_kbit_training.__code__.co_consts
    model = dense_model().bfloat16()
    model.hqq_quantized = True
    assert prepare_model_for_kbit_training(model).dtype == torch.bfloat16


def test_a_failed_load_still_leaves_a_dense_model_changed(tmp_path):
    add(dense_model(num_key_value_heads=4)).save_pretrained(tmp_path)
    model = dense_model()
    with pytest.raises(RuntimeError, match="size mismatch"):
        PeftModel.from_pretrained(model, tmp_path)
    assert isinstance(model.model.layers[0].mlp.up_proj, Linear)


def test_transformers_own_reader_still_drops_the_magnitudes_of_dora(tmp_path):
    adapted, model = add(dense_model(), use_dora=True), dense_model()
    adapted.save_pretrained(tmp_path)
    model.load_adapter(tmp_path)
    assert relative_error(logits(model), logits(adapted)) > 0.05
