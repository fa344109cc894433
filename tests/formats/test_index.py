import json
import random

import pytest
import torch
from safetensors.torch import save_file

from hf_exq.formats.errors import CheckpointError
from hf_exq.formats.index import index_checkpoint
from hf_exq.formats.module import TensorInfo

TENSORS = {
    "a.qweight": torch.ones(8, 16, dtype=torch.int32),
    "a.scales": torch.ones(2, 16, dtype=torch.bfloat16),
    "b.step": torch.tensor(1.0),
}
WRITERS = {
    "odd.safetensors": save_file,
    "odd.bin": torch.save,
    "old.pt": lambda tensors, path: torch.save(tensors, path, _use_new_zipfile_serialization=False),
}


@pytest.fixture(params=WRITERS)
def file(request, tmp_path):
    WRITERS[request.param](TENSORS, tmp_path / request.param)
    return tmp_path / request.param


@pytest.fixture
def shard_index(tmp_path):
    places = {name: f"{name[0]}.safetensors" for name in TENSORS}
    for shard in set(places.values()):
        save_file({name: TENSORS[name] for name in places if places[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return tmp_path / "model.safetensors.index.json"


def test_index_of_one_file(file):
    expected = {name: TensorInfo(file, value.shape, value.dtype) for name, value in TENSORS.items()}
    assert index_checkpoint(file) == expected


def test_a_cut_anywhere_names_the_file(file):
    whole = file.read_bytes()
    for length in [0, 7, len(whole) - 1, *random.Random(0).sample(range(len(whole)), 30)]:
        file.write_bytes(whole[:length])
        with pytest.raises(CheckpointError, match=file.name):
            index_checkpoint(file)


@pytest.mark.parametrize(("lost_bytes", "name"), [(1, "a.scales"), (64, "a.scales"), (65, "a.qweight")])
def test_a_cut_in_the_data_names_the_tensor(lost_bytes, name, shard_index):
    shard = shard_index.with_name("a.safetensors")
    shard.write_bytes(shard.read_bytes()[:-lost_bytes])
    with pytest.raises(CheckpointError, match=rf"a\.safetensors is truncated.* {name} "):
        index_checkpoint(shard_index)


def test_a_git_lfs_pointer(file):
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 4000000000\n")
    with pytest.raises(CheckpointError, match=f"{file.name}.*git lfs pull"):
        index_checkpoint(file)


def test_pickled_objects_are_not_loaded(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "module.pt")
    with pytest.raises(CheckpointError, match=r"module\.pt.*Python objects"):
        index_checkpoint(tmp_path / "module.pt")


def test_a_pickle_that_is_no_state_dict(tmp_path):
    torch.save({"model": TENSORS}, tmp_path / "nested.pt")
    with pytest.raises(CheckpointError, match=r"nested\.pt.*state_dict"):
        index_checkpoint(tmp_path / "nested.pt")


def test_shards(shard_index):
    files = {name: info.file.name for name, info in index_checkpoint(shard_index).items()}
    assert files == {"a.qweight": "a.safetensors", "a.scales": "a.safetensors", "b.step": "b.safetensors"}


def test_a_missing_shard(shard_index):
    shard_index.with_name("b.safetensors").unlink()
    with pytest.raises(CheckpointError, match=r"b\.safetensors.*b\.step.*missing"):
        index_checkpoint(shard_index)


@pytest.mark.parametrize(
    ("names", "message"),
    [(["b.other"], r"tensor b\.step is missing"), (["b.step", "a.scales"], r"a\.scales is in both")],
)
def test_a_shard_with_the_wrong_tensors(names, message, shard_index):
    save_file({name: torch.ones(1) for name in names}, shard_index.with_name("b.safetensors"))
    with pytest.raises(CheckpointError, match=message):
        index_checkpoint(shard_index)


@pytest.mark.parametrize("contents", ["", "[]", "{}", '{"weight_map": {"a": 1}}', '{"weight_map": {"a": "../a.bin"}}'])
def test_a_bad_shard_index(contents, shard_index):
    shard_index.write_text(contents)
    with pytest.raises(CheckpointError, match=shard_index.name):
        index_checkpoint(shard_index)
