"""Whatever is done to a model after it has run, the engine follows it or leaves the call to the stock code."""

import copy
import sys

import pytest
import torch
from peft import AdaptionPromptConfig, IA3Config, OFTConfig, get_peft_model
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from hf_exq import ExqConfig
from hf_exq.engine.calls.forward import CACHE
from tests.engine.models import LIMITS, fused_model, prompts, slow_path_lines, stock_path, traced
from tests.kernels import error
from tests.models import dense_twin, logits


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        output = self.inner(*args, **kwargs)
        return (2 * output[0], *output[1:]) if isinstance(output, tuple) else output.flip(-1)


def swap_class(model, _):
    mlp = model.model.layers[0].mlp
    mlp.__class__ = type("Doubled", (type(mlp),), {"forward": lambda self, x: 2 * type(self).__base__.forward(self, x)})


def replace_config(model, _):
    model.model.config = copy.deepcopy(model.config)
    model.model.config.num_hidden_layers = 1


def copy_body(model, _):
    model.original = [model.model]
    model.model = copy.copy(model.model)
    model.model._modules = model.model._modules | {"norm": copy.deepcopy(model.model.norm)}
    model.model.norm.weight.data.neg_()


def wrap(name):
    return lambda model, _: model.set_submodule(name, Wrapper(model.get_submodule(name)))


def replace_attention(_, monkeypatch):
    stock = ALL_ATTENTION_FUNCTIONS["sdpa"]
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", lambda m, q, *a, **k: stock(m, -q, *a, **k))


CHANGES = {
    "class": swap_class,
    "config": replace_config,
    "shallow copy": copy_body,
    "layer types": lambda model, _: model.config.layer_types.reverse(),
    "wrapped attention": wrap("model.layers.1.self_attn"),
    "wrapped layer": wrap("model.layers.0"),
    "no first norm": lambda model, _: setattr(model.model.layers[0], "input_layernorm", torch.nn.Identity()),
    "no last norm": lambda model, _: setattr(model.model, "norm", torch.nn.Identity()),
    "attention function": replace_attention,
    "RoPE function": lambda model, patch: patch.setattr(
        sys.modules[type(model).__module__], "apply_rotary_pos_emb", lambda q, k, *_: (-q, k)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows(kernels, monkeypatch, change):
    model = fused_model(kernels, "qwen2", use_sliding_window=True, sliding_window=4, max_window_layers=1)
    before = logits(model)
    CHANGES[change](model, monkeypatch)
    actual, generated = logits(model), traced(model, prompts(model, [9]), 1).logits[0]
    with stock_path(model):
        expected, expected_generated = logits(model), traced(model, prompts(model, [9]), 1).logits[0]
    assert max(error(actual, expected), error(generated, expected_generated)) <= LIMITS[model.dtype]
    assert error(before, expected) > 10 * LIMITS[model.dtype]


@pytest.mark.parametrize(
    "config",
    [
        IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"], init_ia3_weights=False),
        OFTConfig(target_modules=["down_proj"], oft_block_size=8, r=0, init_weights=False),
        AdaptionPromptConfig(adapter_len=2, adapter_layers=1, task_type="CAUSAL_LM"),
    ],
    ids=lambda config: config.peft_type.value,
)
def test_other_kinds_of_adapter_on_dense_linears(kernels, caplog, config):
    base = fused_model(
        kernels, options=ExqConfig(modules_to_not_convert=["down_proj", "self_attn"], calibration=None), head_dim=32
    )
    model = get_peft_model(base, copy.deepcopy(config)).eval()
    actual = logits(model, use_cache=False)
    with stock_path(model):
        assert torch.equal(actual, logits(model, use_cache=False))
    assert "peft." in slow_path_lines(caplog)[0]


def test_a_change_shows_in_beam_search_and_after_it(kernels):
    model = fused_model(kernels, num_hidden_layers=1)
    for scaling in (0.125, 0.5, 0.02):
        model.model.layers[0].self_attn.scaling = scaling
        actual = traced(model, prompts(model, [9]), 2, num_beams=2).logits[0]
        with stock_path(model):
            assert error(actual, traced(model, prompts(model, [9]), 2, num_beams=2).logits[0]) <= LIMITS[model.dtype]
        traced(model, prompts(model, [9]), 2, num_beams=2)


def test_a_hook_may_keep_the_heads_input(kernels):
    model, kept = fused_model(kernels), []
    model.lm_head.register_forward_hook(lambda _, inputs, output: kept.append((inputs[0], inputs[0].clone())))
    traced(model, prompts(model, [4]), 4, min_new_tokens=4)
    assert [torch.equal(*pair) for pair in kept] == [True] * 4


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_step_after_an_eager_prompt(kernels):
    model = fused_model(kernels, num_hidden_layers=1)
    graphs, twin = [], dense_twin(model)
    step = torch.compile(
        lambda token, cache: model(token, **{CACHE: cache}).logits,
        fullgraph=True,
        backend=lambda graph, _: graphs.append(graph) or graph,
    )
    for seed in range(3):
        ids = prompts(model, [6], seed)["input_ids"]
        actual = step(ids[:, 5:].clone(), model(ids[:, :5])[CACHE])
        assert error(actual, twin(ids).logits[:, 5:]) <= LIMITS[model.dtype]
    assert len(graphs) == 1
