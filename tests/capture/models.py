"""Builds tiny models that the engine has no description of, and checks what they generate."""

import torch
from transformers import AutoConfig

from tests.engine.models import prompts, teacher_forced, traced, worst_error
from tests.models import SIZES, dense_twin, quantized_model

LIMIT = 0.008  # the relative error allowed in fp16 logits, against the dense fp32 twin
DERIVED = "a setting that the config does not take"
SETTINGS = {
    "cohere": {"use_qk_norm": True},
    "starcoder2": {"sliding_window": 12},
    "cohere2": {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "gpt2": {},
    "gpt_neox": {},
    "falcon": {"head_dim": DERIVED},
    "phi": {"attn_implementation": "eager"},
    "bloom": {},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2},
    "bamba": {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 16, "mamba_chunk_size": 8},
}


def undescribed(kernels, model_type="cohere", dtype=torch.float16, **settings):
    settings = SIZES | SETTINGS.get(model_type, {}) | settings
    implementation = settings.pop("attn_implementation", None)
    config = AutoConfig.for_model(model_type, **{name: value for name, value in settings.items() if value != DERIVED})
    model = quantized_model(config, dtype=dtype, device=kernels.device)
    if implementation:
        model.set_attn_implementation(implementation)
    return model


def generate_and_check(model, lengths=(3,), tokens=6, reference=None, **options):
    """Generates, and compares every step's logits with one forward over the whole text, by default the dense twin's."""
    inputs = prompts(model, lengths)
    output = traced(model, inputs, tokens, **options)
    assert worst_error(output, teacher_forced(reference or dense_twin(model), inputs, output)) < LIMIT
    return output


def refusals(caplog):
    return [message.partition(" because ")[2] for message in caplog.messages if "without a CUDA graph" in message]
