"""A file packs layers that other checkpoints leave dense, and the other way round. The engine runs them all."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type
from transformers import AutoModelForCausalLM

from hf_exq.formats.gguf.families import Kind, tensor_table
from tests.engine.model.architectures.models import assert_near, text_config
from tests.engine.model.architectures.table import DELTA, FULL, TEXT_MODELS
from tests.engine.models import prompts, teacher_forced, traced
from tests.formats.gguf.families.models import contents_of, model_from, save
from tests.models import dense_model

# The engine's cases, without what GGUF cannot express.
CHANGES = {
    "glm4_moe_lite": {"attention_bias": False, "q_lora_rank": 64},
    "nemotron_h": {"layers_block_type": [DELTA, "moe", FULL, "moe"], "mlp_bias": False},
    "granitemoehybrid": {},
    "qwen4_exp": {"hc_lowrank": 64},
}


@pytest.mark.parametrize("case", CHANGES)
def test_each_steps_logits_are_the_files(gpu, case, tmp_path, caplog):
    model_type, settings = TEXT_MODELS[case]
    config = text_config(model_type, settings | CHANGES[case])
    matrices = [each for each in tensor_table(config) if each.kind not in (Kind.MATRIX, Kind.VECTOR)]
    types = {name: Type.Q5_1 for entry in matrices for name, shape in entry.parts.items() if shape[-1] % 32 == 0}
    file = save(tmp_path / "model.gguf", *contents_of(config, dense_model(config).state_dict()), types)
    model = AutoModelForCausalLM.from_pretrained(file.path, dtype=torch.float16, device_map=gpu.device)
    twin = model_from(file).to(gpu.device)
    for lengths in ([5], [20, 3]):
        inputs = prompts(model, lengths)
        output = traced(model, inputs, 3)
        assert_near(output, lambda each: teacher_forced(each, inputs, output), twin, model.dtype)  # noqa: B023
    assert "slower code" not in caplog.text
