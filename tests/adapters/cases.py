"""Seeded adapter set-ups that are the same on any Llama-like base: quantized or dense, on any device, in any dtype.

A builder changes its base, so make the dense twin first. Each gives a PeftModel in eval mode.
"""

import copy
import functools
import warnings
import zlib

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from peft.tuners.lora import LoraLayer
from peft.utils.hotswap import hotswap_adapter_from_state_dict

LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
STRENGTH = 0.02  # the standard deviation of an update's entries, at a scaling of 1 and a width of 64


def _noise(name, like, deviation):
    """Exact in bf16, so that an adapter's dtype hardly matters."""
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    return (deviation * torch.randn(like.shape, generator=generator)).bfloat16().to(like)


@torch.no_grad()
def randomize(model, adapter, seed=0, strength=STRENGTH):
    """Fills the adapter in place. The values depend on the seed and the parameters' names alone."""
    for name, parameter in model.named_parameters():
        if adapter not in name.split("."):
            continue
        noise = functools.partial(_noise, f"{seed}.{name}", parameter)
        if ".lora_A." in name:
            parameter.copy_(noise(parameter.shape[1] ** -0.5))
        elif ".lora_embedding_A." in name:
            parameter.copy_(noise(1 / 8))
        elif ".lora_B." in name or ".lora_embedding_B." in name:
            parameter.copy_(noise(8 * strength * parameter.shape[-1] ** -0.5))
        elif ".lora_magnitude_vector." in name:
            parameter.mul_(1 + noise(5 * strength))
        else:  # a copy of a whole module, or of some tokens' embeddings
            parameter.add_(noise(strength))


def add(model, adapter="default", *, strength=STRENGTH, upcast=True, **settings):
    """Adds a random adapter to a base or a PeftModel. As in PEFT, only the first becomes active."""
    settings = {"r": 8, "target_modules": LINEARS} | copy.deepcopy(settings)
    config = LoraConfig(task_type="CAUSAL_LM", **({"lora_alpha": settings["r"]} | settings))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has no bias")
        if hasattr(model, "get_base_model"):
            model.add_adapter(adapter, config, autocast_adapter_dtype=upcast)
        else:
            model = get_peft_model(model, config, adapter, autocast_adapter_dtype=upcast)
    randomize(model, adapter, strength=strength)
    return model.eval()


def _with(**settings):
    return functools.partial(add, **settings)


def resized_vocabulary(base):
    size = base.config.vocab_size
    base.resize_token_embeddings(size + 5, mean_resizing=False)
    for table in (base.get_input_embeddings().weight, base.get_output_embeddings().weight):
        table.data[size:] = _noise("new tokens", table[size:], 0.08)
    return add(base, modules_to_save=["embed_tokens", "lm_head"])


def two_adapters(base, first=None, second=None):
    """The active one is "default". "other" has another rank, and shares only some of its layers."""
    model = add(base, **({"target_modules": LINEARS[:-1]} | (first or {})))
    return add(model, "other", **({"r": 3, "lora_alpha": 6, "target_modules": LINEARS[1:]} | (second or {})))


def two_active(base, **settings):
    model = two_adapters(base, **settings)
    activate_both(model)
    return model


def activate_both(model):
    model.base_model.set_adapter(["default", "other"])


def _activate_weighted_sum(model):
    model.add_weighted_adapter(["default", "other"], [0.5, -1.5], "mix", combination_type="cat")
    model.set_adapter("mix")
    model.eval()


def _delete_active(model):
    with warnings.catch_warnings(action="ignore"):  # that "other" becomes active
        model.delete_adapter("default")
    model.active_adapter = "other"  # the layers have switched, but the PeftModel has not


def _replace_under_the_same_name(model):
    _delete_active(model)
    add(model, r=5, lora_alpha=10).set_adapter("default")


def _add_and_activate(model):
    add(model, "third", r=20).set_adapter("third")


def _hot_swap(model):
    weights = get_peft_model_state_dict(model, save_embedding_layers=False)
    swapped = {key.replace(".weight", ".default.weight"): value.roll(1, 1) for key, value in weights.items()}
    hotswap_adapter_from_state_dict(model, swapped, "default", model.peft_config["default"])


def _optimizer_step(model):
    """With made-up gradients, so that both models take the same step."""
    parameters = {name: each for name, each in model.named_parameters() if ".default." in name}
    for name, parameter in parameters.items():
        parameter.grad = _noise(f"gradient.{name}", parameter, 1.0)
    optimizer = torch.optim.AdamW(parameters.values(), lr=0.02)
    optimizer.step()
    optimizer.zero_grad()


def _write_through_data(model):
    """Which no version counter sees."""
    for name, parameter in model.named_parameters():
        if ".lora_B.default." in name:
            parameter.data.mul_(-1)


def _rescale(model):
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            layer.set_scale("default", 0.25)


# name: a function of the base
CASES = {
    "all linears": add,
    "in the base's dtype": _with(upcast=False),
    "k_proj alone": _with(target_modules=["k_proj"], strength=3 * STRENGTH),
    "q_proj and v_proj": _with(target_modules=["q_proj", "v_proj"]),
    "up_proj alone": _with(target_modules=["up_proj"]),
    "o_proj and down_proj": _with(target_modules=["o_proj", "down_proj"]),
    "the second layer alone": _with(layers_to_transform=[1]),
    **{f"rank {rank}": _with(r=rank) for rank in (1, 13, 64, 256)},
    "rank_pattern": _with(rank_pattern={"k_proj": 2, "layers.0.mlp.up_proj": 24}),
    "alpha_pattern": _with(alpha_pattern={"v_proj": 24, "layers.1.mlp.gate_proj": 1}),
    "rsLoRA": _with(r=16, lora_alpha=6, use_rslora=True),
    "dropout": _with(lora_dropout=0.5),
    "DoRA": _with(use_dora=True, lora_alpha=12),
    "DoRA on some": _with(use_dora=True, target_modules=["k_proj", "gate_proj"]),
    "LoRA bias": _with(lora_bias=True, lora_alpha=12),
    "modules_to_save": _with(modules_to_save=["lm_head", "norm", "input_layernorm"]),
    "resized vocabulary": resized_vocabulary,
    "embedding": _with(target_modules=["embed_tokens", "q_proj"]),
    "head": _with(target_modules=["lm_head"]),
    "embedding, head and linears": _with(target_modules=["embed_tokens", "lm_head", *LINEARS]),
    "trainable tokens": _with(trainable_token_indices=list(range(2, 40))),
    "two active": two_active,
    "LoRA then DoRA": functools.partial(two_active, second={"use_dora": True}),
    "DoRA then LoRA": functools.partial(two_active, first={"use_dora": True}),
    # Variants with a forward of their own. With these invocation tokens, `token_ids` switches aLoRA on mid-row.
    "aLoRA": _with(alora_invocation_tokens=[17]),
    "block-diagonal": _with(
        target_modules=["q_proj", "o_proj"],
        use_bdlora={"target_modules_bd_a": ["o_proj"], "target_modules_bd_b": ["q_proj"], "nblocks": 2},
    ),
}

# name: a function of `two_adapters(base)`, which must show in the next call. `disable_adapter()` is a context.
CHANGES = {
    "set_adapter": lambda model: model.set_adapter("other"),
    "several active": activate_both,
    "disable": lambda model: model.base_model.disable_adapter_layers(),
    "delete_adapter": _delete_active,
    "another under the same name": _replace_under_the_same_name,
    "add_adapter": _add_and_activate,
    "add_weighted_adapter": _activate_weighted_sum,
    "hot-swap": _hot_swap,
    "optimizer step": _optimizer_step,
    "write through .data": _write_through_data,
    "set_scale": _rescale,
}

# adapter_names= for four rows of `two_adapters(base)`
MIXED_ROWS = ["other", "__base__", "default", "other"]
