"""Qwen4's n-gram table stays in the checkpoint's files, whatever is done with the model."""

import copy
import pickle
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from hf_exq import ExqConfig
from hf_exq.calibration import method
from hf_exq.calibration.indexers import quick_indexers
from hf_exq.formats import index
from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.table import MappedTable
from hf_exq.nn import mapped
from tests.loading.files import editing_tensors
from tests.loading.tables import ROWS, SHARDS, TABLE, WIDTH, make_fp8, qwen4, qwen4_with_tower, take_shards
from tests.models import dense_twin, load, logits, quant_layers, relative_error, token_ids


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    qwen4().save_pretrained(folder := tmp_path_factory.mktemp("qwen4"))
    return folder


@pytest.fixture
def folder(source, tmp_path):
    return shutil.copytree(source, tmp_path / "copy")


def rows_of(model, device="cpu"):
    return model.get_submodule(TABLE)(torch.arange(ROWS, device=device).view(2, -1)).flatten(0, 1).cpu()


def test_a_model_runs_on_the_stored_rows_after_its_folder_is_gone(folder, device):
    stock, model = qwen4(), load(folder, device_map=device)
    shutil.rmtree(folder)
    assert torch.equal(rows_of(model, device), stock.get_submodule(TABLE).weight)
    assert relative_error(logits(model), logits(dense_twin(model))) < 1e-4
    assert model.num_parameters() == stock.num_parameters()
    assert not [name for name in quant_layers(model) if any(part in name for part in ("hyper", "indexer", ".ple."))]
    assert "model.layers.1.self_attn.q_proj" in quant_layers(model)

    table = model.get_submodule(TABLE).table
    assert torch.equal(rows_of(model.to("cpu", torch.bfloat16)), stock.get_submodule(TABLE).weight.bfloat16())
    adapted = get_peft_model(
        copy.deepcopy(model).to(torch.float32), LoraConfig(r=2, target_modules=["value_proj"])
    ).train()
    adapted(input_ids=token_ids(model), labels=token_ids(model)).loss.backward()
    assert any(each.grad is not None and each.grad.any() for each in adapted.parameters())
    assert adapted.get_base_model().get_submodule(TABLE).table is table


def test_a_table_may_be_whole_in_another_dtype_in_fp8_or_pickled(folder):
    with editing_tensors(folder) as tensors:
        stored = dict(tensors)
        rows = tensors[f"{TABLE}.weight"] = take_shards(tensors).half()
    assert torch.equal(rows_of(load(folder, dtype=torch.bfloat16)), rows.bfloat16())
    with editing_tensors(folder) as tensors:
        del tensors[f"{TABLE}.weight"]
        tensors |= stored
        rows = make_fp8(tensors)
    assert torch.equal(rows_of(load(folder)), rows)
    torch.save(tensors, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert torch.equal(rows_of(load(folder)), rows)


def test_either_class_reads_a_vision_checkpoint_and_a_file_too_large_to_map(tmp_path, monkeypatch):
    def safe_open(*args, backend="mmap", stock=index.safe_open, **options):
        if backend == "mmap":
            raise RuntimeError("unable to mmap 40966151520 bytes from file: Cannot allocate memory (12)")
        return stock(*args, backend=backend, **options)

    (stock := qwen4_with_tower()).save_pretrained(tmp_path)
    monkeypatch.setattr(index, "safe_open", safe_open)
    text, whole = load(tmp_path), load(tmp_path, auto=AutoModelForImageTextToText)
    assert torch.equal(rows_of(text), stock.get_submodule(TABLE.replace("model.", "model.language_model.")).weight)
    assert torch.equal(logits(text), logits(whole))


def test_a_damaged_table_is_named(folder):
    shard, rows = f"{TABLE}.shard_{{}}.weight".format, torch.zeros(24, WIDTH)
    everything = {shard(number): None for number in range(SHARDS)}
    codes, scale = {f"{TABLE}.weight": torch.zeros(ROWS, WIDTH).to(torch.float8_e4m3fn)}, f"{TABLE}.weight_scale"
    stored = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    for message, changes in {
        "shard_3.weight is missing": {shard(3): None},
        "has 240 rows in 10 tensors.*needs 256": {shard(10): None},
        r"shard_2.weight has shape \[24, 8\]": {shard(2): rows[:, :8]},
        "shard_2.weight is torch.float16": {shard(2): rows.half()},
        "stored as torch.int8": {shard(0): rows.char()},
        "both whole and in shards": {f"{TABLE}.weight": rows},
        "such as .*shard_0.weight_scale": {f"{TABLE}.shard_0.weight_scale": rows},
        "no tensor for .*ngram_embedding.weight": everything,
        "weight_scale is missing": everything | codes,
        "other scales than one float": everything | codes | {scale: torch.ones(ROWS, 1)},
        "weight_scale is not finite": everything | codes | {scale: torch.tensor([torch.nan])},
    }.items():
        with editing_tensors(folder) as tensors:
            tensors.clear()
            tensors |= {key: each for key, each in (stored | changes).items() if each is not None}
        with pytest.raises(CheckpointError, match=message):
            load(folder)


def test_a_state_dict_fits_only_a_model_with_the_same_table(source, tmp_path, monkeypatch):
    qwen4(seed=1).save_pretrained(tmp_path)
    model, other, rows = load(source), load(tmp_path), qwen4().get_submodule(TABLE).weight.detach()
    before = logits(model)
    assert sum(each.nbytes for key, each in model.state_dict().items() if key.startswith(TABLE)) == 16
    with pytest.raises(ValueError, match="another .*ngram_embedding.weight"):
        model.load_state_dict(other.state_dict())
    changed = rows.clone().index_fill_(0, torch.tensor(77), 0)
    with pytest.raises(ValueError, match="other rows in .*ngram_embedding.weight"):
        model.load_state_dict({f"{TABLE}.weight": changed}, strict=False)
    assert torch.equal(logits(model), before)

    others = {key: each for key, each in model.state_dict().items() if not key.startswith(TABLE)}
    model.load_state_dict(others | {f"{TABLE}.shard_{at}.weight": each for at, each in enumerate(rows.chunk(SHARDS))})
    monkeypatch.setattr(mapped, "MOST_JOINED_BYTES", 1000)
    assert torch.equal(model.get_submodule(TABLE).weight[20:30], rows[20:30])
    with pytest.raises(RuntimeError, match="stays in the checkpoint's files"):
        model.get_submodule(TABLE).weight.sum()


def test_a_pickle_names_the_files_and_notices_if_they_are_gone(folder):
    model = load(folder)
    pickled = pickle.dumps(model)
    assert torch.equal(logits(pickle.loads(pickled)), logits(model))
    (folder / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="deleted or replaced. Use save_pretrained"):
        pickle.dumps(model)
    with pytest.raises(CheckpointError, match="this pickle's table, is missing"):
        pickle.loads(pickled)
    qwen4(seed=1).save_pretrained(folder)
    with pytest.raises(CheckpointError, match="no longer has this pickle's table"):
        pickle.loads(pickled)


def test_calibration_goes_block_by_block_and_reads_only_the_rows_of_its_text(source, monkeypatch, caplog):
    monkeypatch.setattr(MappedTable, "pieces", None)
    monkeypatch.setattr(method._Calibration, "_as_it_is", None)
    stock, model = qwen4(), load(source, options=ExqConfig(calibration="thorough"))
    ids = token_ids(model, 8, 32)
    errors = [relative_error(logits(each, ids), logits(stock, ids)) for each in (model, load(source))]
    assert errors[0] < 0.9 * errors[1]
    with quick_indexers(stock):
        skipping = logits(stock, ids)
    assert torch.equal(skipping, logits(stock, ids))
    assert "plainly rounded" not in caplog.text
