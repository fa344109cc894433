"""Adapters on GGUF's blocks and on a packed embedding: running, saving and merging them, against the dense model."""

import pytest
import torch
from peft import PeftModel

from hf_exq.formats.packed import Encoding
from hf_exq.nn.linear import PackedLayer
from tests.adapters.cases import add
from tests.blocks import in_blocks
from tests.engine.model.test_adapters import check
from tests.engine.models import fused_model, slow_path_lines
from tests.models import dense_twin, logits, relative_error
from tests.nn.test_embedding import is_shared, packed_model

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT warns of every adapter on a tied layer.

ON_EMBEDDINGS = {
    "LoRA on the embedding": {"target_modules": ["embed_tokens", "q_proj"]},
    "LoRA on the head": {"target_modules": ["lm_head"]},
    "tied LoRA": {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
    "a saved embedding": {"modules_to_save": ["embed_tokens"]},
    "a saved head": {"modules_to_save": ["lm_head"]},
    "tied saved modules": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "trainable tokens": {"trainable_token_indices": [3, 5, 40]},
}


def records(model):
    return {name: each.qweight.clone() for name, each in model.named_modules() if isinstance(each, PackedLayer)}


@pytest.mark.parametrize("is_tied", [True, False])
@pytest.mark.parametrize("case", ON_EMBEDDINGS)
def test_an_adapter_on_the_embedding_or_the_head(tmp_path, case, is_tied):
    base = packed_model("gemma", is_tied)
    before, twin, model = logits(base), add(dense_twin(base), **ON_EMBEDDINGS[case]), add(base, **ON_EMBEDDINGS[case])
    expected = logits(twin)
    assert relative_error(logits(model), expected) < 1e-5
    for name, source in (("packed", model), ("dense", twin)):
        source.save_pretrained(tmp_path / name)
        loaded = PeftModel.from_pretrained(packed_model("gemma", is_tied), tmp_path / name)
        assert relative_error(logits(loaded), expected) < 1e-5
    merged = model.merge_and_unload()
    merged.tie_weights()  # This must not undo the merge.
    assert relative_error(logits(merged), expected) < 0.3 * relative_error(before, expected)


@pytest.mark.parametrize("bits", [8, 16])
def test_a_merge_changes_only_the_adapted_layers(bits):
    base = packed_model()
    before, twin = records(base), add(dense_twin(base), target_modules=["q_proj", "up_proj"])
    base.hf_quantizer.gguf = object()
    merged = add(base, target_modules=["q_proj", "up_proj"]).merge_and_unload(bits=bits)
    assert relative_error(logits(merged), logits(twin)) < (0.01 if bits == 8 else 1e-5)
    assert merged.config.tie_word_embeddings and (bits == 16 or is_shared(merged))
    for name, each in records(merged).items():
        layout = merged.get_submodule(name).layout
        if name.endswith(("q_proj", "up_proj")):
            assert (layout.encoding, layout.bits, layout.group_size, layout.scale_type) == (Encoding.INTEGER, 8, 32, 0)
        else:
            assert torch.equal(each, before[name])


def test_unmerging_restores_the_embedding():
    model = add(packed_model(), target_modules=["embed_tokens"])
    expected = logits(model)
    model.merge_adapter()
    assert 0 < relative_error(logits(model), expected) < 0.02
    model.unmerge_adapter()
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("kind", ["iq_low", "q3_k"])
def test_coarse_types_refuse_a_merge_in_4_bits(kind):
    model = add(in_blocks(packed_model(is_tied=False), other=kind))
    with pytest.raises(ValueError, match=r"v_proj has fewer than 4.*8 bits"):
        model.merge_and_unload(bits=4)


def test_mixed_types_run_on_the_engine_with_an_adapter_and_merged(kernels, fused_calls, caplog):
    base = in_blocks(fused_model(kernels, num_hidden_layers=1, intermediate_size=128, tie_word_embeddings=True))
    base.hf_quantizer.gguf = object()
    twin, model = (add(each, target_modules=["k_proj", "v_proj", "up_proj"]) for each in (dense_twin(base), base))
    assert model.dtype == torch.float16
    check(model, twin)
    check(merged := model.merge_and_unload(), dense_twin(merged))
    assert len(fused_calls) == 2 and not slow_path_lines(caplog)
