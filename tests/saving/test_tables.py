"""Every save keeps Qwen4's n-gram table, in the shards that transformers itself would write."""

import json
import shutil
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, modeling_utils

from hf_exq.cli import main
from hf_exq.formats import table
from hf_exq.nn.mapped import MappedEmbedding
from tests.loading.files import editing_config, editing_tensors
from tests.loading.tables import TABLE, make_fp8, qwen4, qwen4_with_tower, table_tensors, take_shards
from tests.models import load, logits, relative_error, save_tokenizer


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    qwen4().save_pretrained(folder := tmp_path_factory.mktemp("qwen4"))
    save_tokenizer(folder)
    return folder


def assert_same_table(folder, source):
    torch.testing.assert_close(table_tensors(folder), table_tensors(source), rtol=0, atol=0)


def test_each_format_keeps_the_shards_also_over_the_folder_that_they_are_read_from(source, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "PIECE_BYTES", 500)
    names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc_embedding", "fc_hidden", "layers.0.mlp.gate")
    with editing_tensors(folder := shutil.copytree(source, tmp_path / "copy")) as tensors:
        tensors |= (prediction := {f"mtp.{name}.weight": torch.randn(2, 64) for name in names})
    expected = logits(model := load(folder))
    for format, size in (("gptq", "50GB"), ("awq", 9000), ("compressed-tensors", "1MB")):
        model.save_pretrained(folder, quantization_format=format, max_shard_size=size)
        assert_same_table(folder, source)
        listed = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
        assert set(listed.values()) == {each.name for each in folder.glob("*.safetensors")}
        assert relative_error(logits(model), expected) < 1e-5
        model = load(folder)
        assert relative_error(logits(model), expected) < 1e-5
        torch.testing.assert_close(model.hf_quantizer.prediction_tensors, prediction, rtol=0, atol=0)


def test_transformers_reads_a_dequantized_save_with_the_end_token_that_was_hashed(source, tmp_path):
    model, ids = load(source).dequantize(), torch.tensor([[5, 6, 89, 7, 8, 3, 9, 10]])
    model.config.eos_token_id = 3  # as Trainer sets it from the tokenizer
    model.save_pretrained(tmp_path, variant="dense")
    stock = AutoModelForCausalLM.from_pretrained(tmp_path, variant="dense")
    assert type(stock.get_submodule(TABLE)) is torch.nn.Embedding
    assert relative_error(logits(stock, ids), logits(model, ids)) < 1e-5
    assert (stock.config.eos_token_id, model.config.eos_token_id) == ([89, 3], 3)


def test_the_shards_keep_their_names_under_a_vision_tower_and_reach_an_upload(tmp_path, monkeypatch):
    (stock := qwen4_with_tower()).save_pretrained(source := tmp_path / "source")
    load(source).save_pretrained(tmp_path / "text")
    assert_same_table(tmp_path / "text", source)
    monkeypatch.setattr(modeling_utils, "hf_api", mock.Mock())
    monkeypatch.setattr(modeling_utils, "create_and_tag_model_card", mock.Mock())
    upload = lambda _, folder, *args, **kwargs: shutil.copytree(folder, tmp_path / "hub")  # noqa: E731
    monkeypatch.setattr(type(stock), "_upload_modified_files", upload)
    load(source, auto=AutoModelForImageTextToText).save_pretrained(tmp_path / "whole", push_to_hub=True)
    assert_same_table(tmp_path / "hub", source)


def test_an_fp8_table_stays_fp8_only_in_a_format_that_has_its_scale(source, tmp_path):
    folder, key = shutil.copytree(source, tmp_path / "fp8"), "model.layers.1.self_attn.o_proj.weight"
    with editing_tensors(folder) as tensors, editing_config(folder) as config:
        rows = make_fp8(tensors)
        config["ple_embedding_dtype"] = "float8_e4m3fn"
    load(folder).save_pretrained(tmp_path / "gptq")
    assert torch.equal(take_shards(saved := table_tensors(tmp_path / "gptq")), rows)
    assert not saved
    assert "ple_embedding_dtype" not in (tmp_path / "gptq" / "config.json").read_text()

    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_convert": ["ngram_embedding"]}
    with editing_tensors(folder) as tensors, editing_config(folder) as config:
        tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": torch.ones(1, 1)}
        config["quantization_config"] = settings
    load(folder).save_pretrained(tmp_path / "again")
    assert_same_table(tmp_path / "again", folder)
    assert settings.items() <= json.loads((tmp_path / "again/config.json").read_text())["quantization_config"].items()


def test_the_commands_keep_the_table_and_never_join_it(source, tmp_path, monkeypatch):
    def load_without_table(model, *args, stock=modeling_utils.PreTrainedModel._finalize_model_loading, **kwargs):
        loaded.append(type(model.get_submodule(TABLE)))
        return stock(model, *args, **kwargs)

    loaded, adapter = [], tmp_path / "adapter"
    lora = LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    get_peft_model(load(source), lora).save_pretrained(adapter)
    monkeypatch.setattr(modeling_utils.PreTrainedModel, "_finalize_model_loading", staticmethod(load_without_table))
    assert main(["quantize", str(adapter), str(tmp_path / "quantized"), "--no-calibration"]) == 0
    assert main(["merge", str(tmp_path / "quantized"), str(adapter), str(tmp_path / "merged"), "--bits", "16"]) == 0
    assert loaded == [MappedEmbedding] * 3
    assert_same_table(tmp_path / "merged", source)
