"""Tests sparse attention well past its budget, and its caches as the engine and the stock code take turns on them.

Where two groups nearly tie, fp16 may choose another than fp32. So the sparse layer is the last, from which such a
choice cannot spread to later tokens, and a few tokens may be off.
"""

import contextlib
import copy
import pickle

import pytest
import torch
from transformers import DynamicCache, cache_utils

import hf_exq
from hf_exq.engine.calls.forward import CACHE
from hf_exq.engine.calls.layers.paged import Paged
from tests.engine.model.architectures.models import LIMITS, text_model
from tests.engine.models import prompts, slow_path_lines, stock_path, teacher_forced, traced
from tests.models import dense_twin

keeps_groups = hasattr(cache_utils, "DynamicCompressedLayer")  # transformers 5.17 keeps each token's key instead.
ONE_LAYER = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}


@pytest.fixture
def model(kernels):
    """It has no recurrent state, so that every transformers can crop its cache."""
    return text_model(kernels, "qwen4_exp", indexer_budget=8, **ONE_LAYER)


def assert_mostly_near(actual, expected, dtype=torch.float16):
    errors = ((actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten()
    assert errors.isfinite().all() and (errors > LIMITS[dtype]).sum() <= 1 + len(errors) // 20


class Turns:
    """Gives a text to the model in parts. Its positions differ between the axes, as an image's do."""

    def __init__(self, model, lengths):
        inputs = prompts(model, lengths)
        self.model, self.ids, self.mask = model, inputs["input_ids"], inputs["attention_mask"]
        counts = self.mask.cumsum(1)
        self.positions = torch.stack([counts // 3, counts, counts % 5])
        self.cache, self.logits = DynamicCache(config=model.config), []

    @torch.no_grad()
    def run(self, count, fused=True, keeps=None):
        """Runs `count` more columns, and then crops all that it does not keep."""
        end = (start := self.cache.get_seq_length()) + count
        inputs = {"attention_mask": self.mask[:, :end], "position_ids": self.positions[..., start:end]}
        with contextlib.nullcontext() if fused else stock_path(self.model):
            logits = self.model(self.ids[:, start:end], **inputs, **{CACHE: self.cache}).logits
        assert isinstance(self.cache.layers[-1], Paged) == fused
        self.logits.append(logits[:, :keeps])
        if keeps is not None:
            self.cache.crop(keeps - count)

    def select(self, rows):
        self.ids, self.mask, self.positions = self.ids[rows], self.mask[rows], self.positions[:, rows]
        self.logits = [each[rows] for each in self.logits]

    @torch.no_grad()
    def check(self, dtype=torch.float16):
        expected = dense_twin(self.model)(self.ids, attention_mask=self.mask, position_ids=self.positions).logits
        assert_mostly_near(torch.cat(self.logits, dim=1)[self.mask.bool()], expected[self.mask.bool()], dtype)


def test_a_padded_batch_generates_past_the_budget(kernels, fused_calls):
    model = text_model(kernels, "qwen4_exp", indexer_budget=8)
    inputs = prompts(model, [38, 5] if kernels.device.type == "cpu" else [700, 5, 130])
    output, twin = (
        traced(model, inputs, 10 if kernels.device.type == "cpu" else 100, eos_token_id=None),
        dense_twin(model),
    )
    assert fused_calls
    assert_mostly_near(torch.stack(output.logits, dim=1), teacher_forced(twin, inputs, output))


@pytest.mark.both_backends  # It is the test of the kernel that moves an indexer's past.
def test_the_engine_and_the_stock_code_take_turns(model):
    take_turns(model).check()


@pytest.mark.parametrize("kernels", ["cpu"], indirect=True)
def test_they_take_turns_in_fp32(kernels):
    take_turns(text_model(kernels, "qwen4_exp", torch.float32, indexer_budget=8, **ONE_LAYER)).check(torch.float32)


def take_turns(model):
    turns = Turns(model, [44, 41, 25])
    for count, fused in ((14, False), (1, True), (7, True), (3, False), (9, True), (1, False), (1, True), (8, False)):
        turns.run(count, fused)
    return turns


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_reordered_and_copied_rows_keep_their_own_padding(model, copied):
    turns, rows = Turns(model, [30, 27]), torch.tensor([1, 0], device=model.device)
    turns.positions[:, 1] = turns.positions[:, 0]  # transformers 5.17 does not reorder them.
    turns.run(18)
    turns.cache.reorder_cache(rows)
    turns.select(rows)
    turns.cache = copied(turns.cache)
    turns.run(6, fused=False)
    turns.run(6)
    turns.check()


def test_drafts_are_cropped_in_pages_and_in_tensors(model):
    turns = Turns(model, [34, 33])
    if keeps_groups:
        turns.cache.layers[0].activate_past_recording()
    turns.run(17, keeps=14)
    turns.run(6, keeps=1)
    turns.run(4, fused=False, keeps=4)
    turns.run(7, keeps=None if keeps_groups else 2)
    if keeps_groups:  # In transformers 5.17, a stock layer's crop leaves the cache's positions too long.
        assert turns.cache.layers[0].keys.shape[2] == 26  # This gives the layer its tensors back.
        turns.cache.crop(-5)
        turns.logits[-1] = turns.logits[-1][:, :2]
    turns.run(5, fused=False, keeps=5)
    turns.run(8)
    turns.check()


@pytest.mark.skipif(not keeps_groups, reason="this transformers keeps every key")
def test_a_crop_into_loaded_groups_fails_as_in_transformers(model):
    turns = Turns(model, [20])
    turns.run(16, fused=False)
    turns.run(2)
    with pytest.raises(RuntimeError, match="beyond the recorded history"):
        turns.cache.crop(-3)


def test_the_stock_code_goes_on_after_right_padding(model):
    turns = Turns(model, [30, 30])
    turns.mask[1, 13:18] = 0
    turns.run(18)
    turns.run(12, fused=False)
    turns.check()


@torch.no_grad()
def test_other_padding_than_the_caches_is_left_to_the_stock_code(model, caplog):
    turns = Turns(model, [14])
    turns.run(13)
    turns.mask[:, :2] = 0
    model(turns.ids[:, 13:], attention_mask=turns.mask, **{CACHE: turns.cache})
    assert "other padding than the cache was made with" in slow_path_lines(caplog)[0]


def test_a_quantized_cache_is_refused(model):
    with pytest.raises(ValueError, match="cannot hold layer 0"):
        hf_exq.QuantizedKVCache(model.config)
