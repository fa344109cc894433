"""Tiny seeded models: dense, loaded through ExqConfig, and the dense twin of a loaded one."""

import copy
import re
import tempfile

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from transformers.pytorch_utils import Conv1D

import hf_exq
from hf_exq import QuantLinear
from hf_exq.nn.experts.module import QuantExperts
from hf_exq.nn.linear import PackedMatrix
from hf_exq.nn.mapped import mapped_embeddings

SIZES = {
    "vocab_size": 96, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 512, "initializer_range": 0.08,
    "tie_word_embeddings": False, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
}  # fmt: skip


def tiny_config(model_type="llama", **settings):
    return AutoConfig.for_model(model_type, **(SIZES | settings))


def dense_model(config="llama", *, seed=0, auto=AutoModelForCausalLM, **settings):
    """A random fp32 model, from a config or a model type. Norms and biases are random too, so that they count."""
    torch.manual_seed(seed)
    model = auto.from_config(tiny_config(config, **settings) if isinstance(config, str) else config)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def load(folder, *, auto=AutoModelForCausalLM, options=None, **kwargs):
    """Loads a model through ExqConfig, with plain rounding, which is quickest, unless `options` are given."""
    return auto.from_pretrained(folder, quantization_config=options or hf_exq.ExqConfig(calibration=None), **kwargs)


def quantized_model(model_type="llama", *, options=None, dtype=torch.float32, device="cpu", **settings):
    """Returns `dense_model`, quantized by saving and loading it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        dense_model(model_type, **settings).save_pretrained(folder)
        return load(folder, options=options, dtype=dtype, device_map=device)


def quant_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}


def mixtures(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantExperts)}


def dense_twin(model):
    """The stock fp32 model with the weights that `model` computes with, on its device."""
    config = copy.deepcopy(model.config)
    del config.quantization_config
    twin = type(model)(config).float()
    state = model.state_dict()
    for name, layer in ((name, each) for name, each in model.named_modules() if isinstance(each, PackedMatrix)):
        del state[f"{name}.qweight"], state[f"{name}._extra_state"]
        state.pop(f"{name}.order", None)
        weight = layer.dequantize(torch.float32)
        is_conv1d = ".experts." not in name and isinstance(twin.get_submodule(name), Conv1D)
        state[f"{name}.weight"] = weight.T if is_conv1d else weight
    for name, experts in mixtures(model).items():
        state = {key: value for key, value in state.items() if not re.match(rf"{name}\.\w+_stack\.", key)}
        state |= {f"{name}.{weight}": experts.dequantize(weight, torch.float32) for weight in experts.form.weights}
    for name, embedding in mapped_embeddings(model).items():
        del state[f"{name}._extra_state"]
        state[f"{name}.weight"] = embedding.weight.float()
    twin.load_state_dict(_fuse_experts(state))
    return apply_swiglu_limit(twin).to(model.device).eval()


def apply_swiglu_limit(model):
    """transformers 5.17 ignores gpt-oss's `swiglu_limit`, and its own 7 is too large for a tiny model to reach."""
    for module in model.modules() if model.config.model_type == "gpt_oss" else ():
        if hasattr(module, "limit"):
            module.limit = getattr(model.config, "swiglu_limit", module.limit)
    return model


def _fuse_experts(state):
    stacks = {}
    for key in sorted(state, key=lambda key: (len(key), key)):  # by expert number
        if match := re.fullmatch(r"(.*\.experts)\.\d+\.(\w+)\.weight", key):
            role = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}.get(match[2], match[2])
            stacks.setdefault(match[1], {}).setdefault(role, []).append(state.pop(key).float())
    for name, roles in stacks.items():
        gate, up, down = (torch.stack(roles[role]) for role in ("gate_proj", "up_proj", "down_proj"))
        state[f"{name}.gate_up_proj"], state[f"{name}.down_proj"] = torch.cat([gate, up], dim=1), down
    return state


def input_device(model):
    """Returns the device for inputs. A model whose first weight is offloaded reports the meta device."""
    return "cpu" if model.device.type == "meta" else model.device


def token_ids(model, rows=2, length=9, seed=0):
    ids = torch.randint(2, 64, (rows, length), generator=torch.Generator().manual_seed(seed))
    return ids.to(input_device(model))


@torch.no_grad()
def logits(model, input_ids=None, **inputs):
    """Returns the model's logits in fp32 on the CPU."""
    input_ids = token_ids(model) if input_ids is None else input_ids.to(input_device(model))
    return model(input_ids=input_ids, **inputs).logits.float().cpu()


def relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


def save_tokenizer(folder):
    """Saves a tokenizer that reads "w5 w7" as the tokens 5 and 7."""
    words = Tokenizer(WordLevel({f"w{token}": token for token in range(SIZES["vocab_size"])}, unk_token="w2"))
    words.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained(folder)
