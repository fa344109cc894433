"""Calibration at load, judged against the dense model on tokens that it has not seen."""

import random

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForSeq2SeqLM, LlamaConfig, LlamaForCausalLM

from hf_exq import ExqConfig
from hf_exq.calibration.blocks import Blocks
from hf_exq.calibration.method import calibrate
from hf_exq.calibration.own_text import Budget
from hf_exq.calibration.room import Memory, Room
from hf_exq.calibration.streams import Streams
from hf_exq.calibration.texts import tokenize_texts
from hf_exq.corpus.documents import MOST_TOKENS
from hf_exq.ops.layout import from_kernel
from hf_exq.placement.budget import MemoryBudget
from tests.loading.files import saved_settings
from tests.memory import PeakMemory, dense_weights_memory
from tests.models import SIZES, dense_model, load, logits, quant_layers, relative_error, save_tokenizer, token_ids
from tests.placement.offloading import device_map

UNSEEN = torch.randint(2, 96, (8, 32), generator=torch.Generator().manual_seed(1))


def texts(tokens=1500):
    rng = random.Random(0)
    return [" ".join(f"w{rng.randrange(2, 96)}" for _ in range(tokens // 3)) for _ in range(3)]


MODES = {"quick": "quick", "texts": texts(), "thorough": "thorough"}
each_mode = pytest.mark.parametrize("calibration", MODES.values(), ids=MODES)


def save_uneven(folder, model_type="llama", **settings):
    """As in trained models, a few channels carry most of the energy."""
    dense = dense_model(model_type, **({"max_position_embeddings": 128} | settings))
    for name, parameter in dense.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight"):
            parameter.data *= 0.3
            parameter.data[::16] = 2
    dense.save_pretrained(folder)
    save_tokenizer(folder)
    return dense


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    folder = tmp_path_factory.mktemp("uneven")
    save_uneven(folder, attention_bias=True)
    return folder


def calibrated(folder, calibration, **kwargs):
    return load(folder, options=ExqConfig(calibration=calibration), **kwargs)


def same_weights(model, other):
    pairs = zip(quant_layers(model).values(), quant_layers(other).values(), strict=True)
    return all(torch.equal(a.qweight, b.qweight) for a, b in pairs)


def test_each_kind_of_calibration_beats_the_one_before(uneven, tmp_path, device, caplog):
    expected = logits(LlamaForCausalLM.from_pretrained(uneven), UNSEEN)
    dtype = torch.float16 if device == "cuda" else torch.float32
    models = [calibrated(uneven, each, device_map=device, dtype=dtype) for each in (None, "quick", texts(4200))]
    plain, sampled, compensated = (relative_error(logits(model, UNSEEN), expected) for model in models)
    assert compensated < sampled < 0.9 * plain
    assert "hook" not in caplog.text and "round" not in caplog.text
    for model in models[1:]:
        model.save_pretrained(tmp_path)
        settings = saved_settings(tmp_path)
        assert (settings["checkpoint_format"], settings["desc_act"]) == ("gptq", False)
        assert same_weights(load(tmp_path, device_map=device), model)


MIXTURE = {"num_local_experts": 4, "num_experts_per_tok": 2}
ARCHITECTURES = {
    "gpt2": {"tie_word_embeddings": True}, "gpt_neox": {}, "phi3": {}, "qwen3": {}, "mixtral": MIXTURE,
    "opt": {"ffn_dim": 128, "init_std": 0.08}, "bloom": {},
    "gemma3_text": {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
}  # fmt: skip


@pytest.mark.parametrize("model_type", ARCHITECTURES)
def test_architectures(tmp_path, model_type, caplog):
    expected = logits(save_uneven(tmp_path, model_type, **ARCHITECTURES[model_type]), UNSEEN)
    plain, *others = (
        relative_error(logits(calibrated(tmp_path, each), UNSEEN), expected) for each in (None, *MODES.values())
    )
    assert max(others) < plain
    assert "round" not in caplog.text


@pytest.mark.parametrize(
    ("model_type", "closing"), [("llama", "mlp.down_proj"), ("gpt_neox", "mlp.dense_4h_to_h"), ("gemma2", None)]
)
def test_only_a_layer_that_adds_straight_into_the_stream_closes_its_block(tmp_path, model_type, closing):
    save_uneven(tmp_path, model_type)
    model = load(tmp_path)
    blocks = Blocks(model, quant_layers(model), token_ids(model))
    assert len(blocks.modules) == 2
    expected = {index: block.get_submodule(closing) for index, block in enumerate(blocks.modules) if closing}
    assert blocks.closing == expected


@pytest.mark.slow
def test_later_layers_undo_the_error_of_earlier_ones(uneven, monkeypatch):
    expected = logits(LlamaForCausalLM.from_pretrained(uneven), UNSEEN)
    matched = relative_error(logits(calibrated(uneven, texts(4200)), UNSEEN), expected)
    monkeypatch.setattr(Blocks, "_just_adds", lambda *args: False)
    assert matched < relative_error(logits(calibrated(uneven, texts(4200)), UNSEEN), expected)


@each_mode
def test_it_is_repeatable_and_leaves_no_trace(uneven, calibration, device):
    plain = calibrated(uneven, None, device_map=device)
    torch.manual_seed(1)
    states = torch.get_rng_state(), torch.cuda.get_rng_state() if device == "cuda" else None
    model = calibrated(uneven, calibration, device_map=device)
    assert torch.equal(torch.get_rng_state(), states[0])
    assert device == "cpu" or torch.equal(torch.cuda.get_rng_state(), states[1])
    torch.manual_seed(2)
    with torch.autocast(device, torch.float16):
        assert same_weights(calibrated(uneven, calibration, device_map=device), model)
    assert not same_weights(plain, model) and model.generation_config == plain.generation_config
    for module, stock in zip(model.modules(), plain.modules(), strict=True):
        assert vars(module).keys() == vars(stock).keys() and not module._forward_hooks | module._forward_pre_hooks
    assert model.hf_quantizer.loader is None and model.hf_quantizer.calibration is None


@each_mode
@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_an_offloaded_model_gets_the_same_weights(uneven, calibration, device, place):
    model = calibrated(uneven, calibration, device_map=device_map(device, place))
    assert all(layer.qweight.is_meta for layer in quant_layers(model.model.layers[1]).values())
    resident = calibrated(uneven, calibration, device_map=device)
    limit = 1e-4 if device == "cpu" else 2e-3  # on a GPU, rounding may tip a few codes
    assert relative_error(logits(model), logits(resident)) < limit


@pytest.mark.parametrize(
    ("calibration", "parts"),
    [("self", ["mlp"]), (texts(), ["self_attn", "mlp", "mlp.gate_proj", "mlp.up_proj"])],
    ids=["self", "texts"],
)
def test_no_more_than_a_block_is_ever_dense(tmp_path, calibration, parts):
    """With texts, the layers that share an input are also copied while they are rounded together."""
    dense = dense_model(max_position_embeddings=128).bfloat16()
    dense.save_pretrained(tmp_path)
    save_tokenizer(tmp_path)
    with dense_weights_memory() as memory:
        calibrated(tmp_path, calibration, dtype=torch.float32)
    weights = [each for part in parts for each in dense.model.layers[0].get_submodule(part).parameters()]
    assert 0 < memory.peak <= sum(each.nbytes for each in weights)


def test_a_config_that_asks_for_hidden_states_gets_each_once(uneven):
    model = calibrated(uneven, "self", output_hidden_states=True)
    assert len(model(token_ids(model)).hidden_states) == 3


@pytest.mark.slow
def test_pickled_weights_are_calibrated_alike(uneven, tmp_path):
    dense = LlamaForCausalLM.from_pretrained(uneven)
    dense.config.save_pretrained(tmp_path)
    torch.save(dense.state_dict(), tmp_path / "pytorch_model.bin")
    save_tokenizer(tmp_path)
    assert same_weights(calibrated(tmp_path, "self"), calibrated(uneven, "self"))


def test_a_model_that_cannot_generate_is_rounded_but_takes_texts(uneven, caplog):
    plain = calibrated(uneven, None, auto=AutoModel)
    assert same_weights(calibrated(uneven, "self", auto=AutoModel), plain)
    assert "LlamaModel cannot generate text by itself, so its weights are plainly rounded" in caplog.text
    assert not same_weights(calibrated(uneven, texts(), auto=AutoModel), plain)


def test_a_failure_to_sample_is_named(uneven, monkeypatch, caplog):
    monkeypatch.setattr(LlamaForCausalLM, "generate", lambda *args, **kwargs: {}["pixel_values"])
    assert same_weights(calibrated(uneven, "self"), calibrated(uneven, None))
    assert "failed to sample text (KeyError: 'pixel_values')" in caplog.text


def test_overflow_is_named(tmp_path, caplog):
    dense = save_uneven(tmp_path)
    dense.model.layers[0].post_attention_layernorm.weight.data *= 1e4
    dense.save_pretrained(tmp_path)
    calibrated(tmp_path, "self", dtype=torch.float16)
    assert "overflow or are NaN in torch.float16" in caplog.text
    with pytest.raises(ValueError, match=r"layers\.0\.mlp\.gate_proj cannot be calibrated: its inputs overflow"):
        calibrated(tmp_path, texts(), dtype=torch.float16)


def test_an_encoder_decoder_samples_but_takes_no_texts(tmp_path, caplog):
    sizes = {"d_model": 64, "d_ff": 128, "d_kv": 16, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
    dense_model(AutoConfig.for_model("t5", vocab_size=96, **sizes), auto=AutoModelForSeq2SeqLM).save_pretrained(
        tmp_path
    )
    save_tokenizer(tmp_path)
    models = [calibrated(tmp_path, each, auto=AutoModelForSeq2SeqLM) for each in (None, "self")]
    assert not same_weights(*models) and "round" not in caplog.text
    with pytest.raises(ValueError, match="one stack of layers"):
        calibrated(tmp_path, texts(), auto=AutoModelForSeq2SeqLM)


@pytest.mark.parametrize("calibration", [texts(), "thorough"], ids=["texts", "thorough"])
def test_blocks_that_share_keys_and_values_run_within_the_whole_model(tmp_path, caplog, calibration):
    sizes = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "layer_types": ["full_attention"] * 4}
    sizes |= {"global_head_dim": 16, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": 96}
    expected = logits(save_uneven(tmp_path, "gemma4_text", **sizes), UNSEEN)
    errors = [relative_error(logits(calibrated(tmp_path, each), UNSEEN), expected) for each in (None, calibration)]
    assert errors[1] < 0.9 * errors[0]
    assert "does not run one block at a time" in caplog.text and "never reach" not in caplog.text


@pytest.mark.slow
def test_little_text_and_unused_experts_are_named_and_do_no_harm(tmp_path, caplog):
    expected = logits(save_uneven(tmp_path, "mixtral", num_local_experts=8, num_experts_per_tok=2), UNSEEN)
    plain, model = (calibrated(tmp_path, each) for each in (None, ["w5 " * 20]))
    assert "only 20 tokens" in caplog.text and "never reach" in caplog.text
    assert relative_error(logits(model, UNSEEN), expected) < 1.1 * relative_error(logits(plain, UNSEEN), expected)


@pytest.mark.parametrize(
    ("calibration", "message"),
    [
        ("wikitext", "must be"), ([[1, 2]], "must be"), (True, "must be"), (iter(["w5"]), "must be"),
        ([], "no text"), (["", " \n"], "no text"), (["w5 w6"], "only 2 tokens"), (["w" * 9 * MOST_TOKENS], "at most"),
    ],
)  # fmt: skip
def test_bad_texts_are_refused_before_any_weight_is_read(uneven, calibration, message):
    with PeakMemory() as memory, pytest.raises(ValueError, match=message):
        calibrated(uneven, calibration)
    assert memory.peak < 2000  # the constructor makes a few tiny tensors, but the embedding alone has 24 kB


def test_texts_need_dense_weights_and_the_models_own_tokenizer(tmp_path, gptq_folder):
    with pytest.raises(ValueError, match="already quantized"):
        calibrated(gptq_folder, texts())
    dense_model(vocab_size=50).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no usable tokenizer"):
        calibrated(tmp_path, texts())
    save_tokenizer(tmp_path)
    with pytest.raises(ValueError, match="gives token 95, but the model has only 50"):
        calibrated(tmp_path, texts())


@pytest.mark.parametrize("start", [[], [1]])
def test_every_token_lands_in_one_window_after_the_start_token(start):
    def tokenizer(texts, verbose):
        return {"input_ids": [start + [int(word[1:]) for word in text.split()] for text in texts]}

    tokenizer.bos_token_id = 1
    batches = tokenize_texts(texts(), tokenizer, AutoConfig.for_model("llama", **SIZES))
    windows = [window for batch in batches for window in batch.tolist()]
    assert [len(window) for window in windows[:-1]] == [512, 512]
    assert all(window[: len(start)] == start for window in windows)
    joined = start + [token for window in windows for token in window[len(start) :]]
    assert joined == [token for text in tokenizer(texts(), False)["input_ids"] for token in text]


@pytest.mark.parametrize("name", ["gptq_v1_ragged_actorder_g128", "autoround_sym_g128", "gptq_v1_dynamic_lm_head"])
@pytest.mark.slow
def test_a_producers_checkpoint_moves_towards_new_targets(shared, name):
    folder = shared / "checkpoints" / name / "model"
    model, goal = load(folder, dtype=torch.float32), load(folder, dtype=torch.float32).dequantize()
    before, targets = {name: from_kernel(each.kernel_weight) for name, each in quant_layers(model).items()}, {}
    torch.manual_seed(0)
    for name in before:
        weight = goal.get_submodule(name).weight.data
        weight += 0.01 * torch.randn(len(weight), 4) @ torch.randn(4, weight.shape[1])
        targets[name] = weight.clone
    error = relative_error(logits(model, UNSEEN), logits(goal, UNSEEN))
    calibrate(model, list(torch.randint(96, (2, 16, 32))), targets)
    assert relative_error(logits(model, UNSEEN), logits(goal, UNSEEN)) < 0.7 * error
    for name, old in before.items():
        new = from_kernel(model.get_submodule(name).kernel_weight)
        assert torch.equal(new.group_map, old.group_map) and new.bits == old.bits


@pytest.mark.parametrize(
    ("spare", "parkable", "host", "missing"),
    [(0, 0, 0, 0), (1 << 36, 0, 0, 0), (-9000, 9000, 9000, 0), (-9, 4, 9, 5), (-9, 9, 4, 5), (9, 0, -5, 5)],
)
def test_the_default_is_thorough_on_a_gpu_with_the_memory(uneven, monkeypatch, caplog, spare, parkable, host, missing):
    monkeypatch.setattr(MemoryBudget, "measure", lambda _: Memory(1 << 36, spare, parkable, host))
    assert same_weights(calibrated(uneven, "self"), calibrated(uneven, "quick" if missing else "thorough"))
    assert ("needs 5 more bytes" in caplog.text) == bool(missing)


def test_the_default_is_quick_if_only_parking_makes_room_and_blocks_cannot_run_alone(uneven, monkeypatch, caplog):
    monkeypatch.setattr(MemoryBudget, "measure", lambda _: Memory(1 << 36, -5, 9, 9))
    monkeypatch.setattr(Blocks, "_trace", lambda *_: 1 / 0)
    assert same_weights(calibrated(uneven, "self"), calibrated(uneven, "quick"))
    assert "needs 5 more bytes" in caplog.text


@pytest.mark.parametrize("size", [1, 1 << 30])
def test_parking_frees_memory_and_changes_no_weight(uneven, device, monkeypatch, size):
    empty, real = [], Streams.finish_block

    def finish_block(streams):
        empty.append(sum(not each.qweight.numel() for each in quant_layers(streams._blocks.model).values()))
        real(streams)

    def with_spare(spare):
        monkeypatch.setattr(MemoryBudget, "measure", lambda _: Memory(1 << 36, spare, size, size))
        return calibrated(uneven, "self", device_map=device)

    expected = with_spare(0)
    monkeypatch.setattr(Streams, "finish_block", finish_block)
    assert same_weights(with_spare(-size), expected)
    blocks = expected.config.num_hidden_layers
    assert len(empty) == blocks and (set(empty) == {7 * (blocks - 1)} if size > 1 else min(empty) >= 1)


def test_fewer_texts_are_written_at_once_where_their_cache_would_not_fit():
    shape = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
    for heads, rows in ((8, 32), (32, 8)):
        config = LlamaConfig(**shape, num_key_value_heads=heads)
        assert Room.of(config, Budget(256, 256), Memory(2 << 30, -9, 9, 99)) == Room(rows, parked_bytes=9)


def test_the_default_follows_the_device(uneven, device):
    expected = calibrated(uneven, "quick" if device == "cpu" else "thorough", device_map=device)
    assert same_weights(calibrated(uneven, "self", device_map=device), expected)
