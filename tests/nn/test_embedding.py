"""A packed embedding, alone and tied to a packed head, against the dense model with the same weights."""

import copy
import functools
import pickle

import pytest
import torch
from accelerate import cpu_offload

from hf_exq.nn.embedding import QuantEmbedding, can_pack
from hf_exq.ops.layout import to_kernel
from tests.blocks import in_blocks
from tests.engine.models import unfused_logits
from tests.models import dense_twin, logits, quantized_model, relative_error, token_ids
from tests.weights import random_blocks


@functools.cache
def _original(model_type, is_tied):
    sizes = {"hidden_size": 128, "head_dim": 32, "num_hidden_layers": 1, "tie_word_embeddings": is_tied}
    return in_blocks(quantized_model(model_type, **sizes))


def packed_model(model_type="llama", is_tied=True):
    return copy.deepcopy(_original(model_type, is_tied))


def is_shared(model):
    head, embedding = model.lm_head, model.get_input_embeddings()
    return head.qweight is embedding.qweight and head.weight is embedding.weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("model_type", ["llama", "gemma"])
def test_rows_are_those_of_the_stock_module(model_type, dtype):
    model = packed_model(model_type)
    packed, stock = (each.get_input_embeddings().to(dtype) for each in (model, dense_twin(model)))
    ids, dense = token_ids(model), packed.to_dense()
    torch.testing.assert_close(packed(ids), stock(ids), rtol=1e-7, atol=0)
    assert type(dense) is type(stock) and torch.equal(dense(ids), packed(ids))
    assert packed(ids[:0]).shape == (0, 9, 128) and packed(ids[0, 0]).shape == (128,)


def test_it_is_traced_as_one_op_and_its_output_can_take_a_gradient():
    embedding, ids = packed_model("gemma").get_input_embeddings(), torch.tensor([[3, 95]])
    assert torch.equal(torch.compile(embedding, backend="eager", fullgraph=True)(ids), embedding(ids))
    embedding(ids).requires_grad_().sum().backward()


def test_bad_ids_and_unknown_modules_are_refused():
    embedding = QuantEmbedding(to_kernel(random_blocks("q5_0", 96, 40)), torch.float32)
    for bad in (-1, 40):
        with pytest.raises(IndexError, match=f"40 tokens got the id {bad}"):
            embedding(torch.tensor([1, bad]))
    with pytest.raises(ValueError, match="float32 ids"):
        embedding(torch.ones(1))
    with pytest.raises(RuntimeError, match="read-only"):
        embedding.weight.data[0] = 0
    assert not can_pack(torch.nn.Embedding(2, 2, max_norm=1)) and not can_pack(embedding)


@pytest.mark.parametrize(
    "rows", [slice(32), slice(40, 70), slice(65, 999), slice(-5, None), slice(9, 9), slice(1, 50, 2)]
)
def test_a_slice_of_the_head_unpacks_only_its_tiles(monkeypatch, rows):
    head = packed_model().lm_head
    expected = head.dequantize()[rows]
    if len(expected) and rows.step is None:
        monkeypatch.setattr(type(head), "dequantize", lambda _: None)
    assert torch.equal(head.weight[rows], expected)
    with pytest.raises(RuntimeError, match="read-only"):
        head.weight[rows].zero_()


def reloaded(model):
    state = copy.deepcopy(model.state_dict())
    model.lm_head.qweight.data.zero_()
    model.load_state_dict(state)
    return model


def retied(model):
    model.lm_head.set_kernel_weight(to_kernel(random_blocks("q4_k", 128, 96)))
    model.tie_weights()
    return model


@pytest.mark.parametrize(
    "change", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), torch.nn.Module.double, reloaded, retied]
)
def test_the_tie_survives(change):
    model = packed_model()
    expected = logits(dense_twin(model))
    model = change(model)
    assert is_shared(model) and relative_error(logits(model), expected) < 1e-5


def test_an_offloaded_tie_runs():
    model = packed_model()
    assert torch.equal(unfused_logits(model), logits(cpu_offload(model, torch.device("cpu"))))


@pytest.mark.parametrize("is_tied", [False, True])
def test_weights_are_counted_and_dequantized_as_on_the_dense_model(is_tied):
    model = packed_model("gemma", is_tied)
    twin = dense_twin(model)
    for excluded in (False, True):
        assert model.num_parameters(exclude_embeddings=excluded) == twin.num_parameters(exclude_embeddings=excluded)
    model = model.dequantize()
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    assert model.all_tied_weights_keys == twin.all_tied_weights_keys and torch.equal(logits(model), logits(twin))


@pytest.mark.parametrize("is_tied", [False, True])
def test_resizing_keeps_the_old_tokens_and_the_tie(is_tied):
    model = packed_model("gemma", is_tied)
    expected = logits(model)
    assert isinstance(model.resize_token_embeddings(96), QuantEmbedding) and is_shared(model) == is_tied
    model.resize_token_embeddings(100)
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == is_tied
    assert logits(model).shape[2] == 100 and relative_error(logits(model)[..., :96], expected) < 1e-5
