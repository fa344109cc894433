"""Device maps, offloading, and the memory that loading takes."""

import weakref

import pytest
import torch
from peft import PeftModel

from hf_exq.integration.loading import Loader
from hf_exq.ops import library
from tests.adapters.files import save_adapter
from tests.conftest import needs_gpu
from tests.models import dense_model, load, logits, quant_layers, relative_error


def device_map(device, last_layer):
    places = dict.fromkeys(
        ["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], device
    )
    return places | {"model.layers.1": last_layer}


def offloaded(folder, device):
    """accelerate takes torch.device("cpu"), unlike "cpu", for an accelerator, so offloading runs without a GPU too."""
    return load(
        folder, dtype=torch.float32, device_map=device_map(0 if device == "cuda" else torch.device("cpu"), "cpu")
    )


@pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")
def test_an_offloaded_model_runs_and_saves(shared, tmp_path, device):
    folder = shared / "checkpoints/gptq_v1_asym_actorder_g32/model"
    expected = logits(load(folder, dtype=torch.float32))
    model = offloaded(folder, device)
    assert relative_error(logits(model), expected) < 1e-4
    assert all(layer.qweight.is_meta and layer.order.is_meta for layer in quant_layers(model.model.layers[1]).values())
    model.save_pretrained(tmp_path, max_shard_size="300kB")
    assert torch.equal(logits(load(tmp_path)), expected)
    with pytest.raises(ValueError, match="offloaded"):
        model.dequantize()


@pytest.mark.parametrize("through_peft", [True, False])
def test_an_adapter_on_an_offloaded_model(gptq_folder, tmp_path, device, through_peft):
    expected = save_adapter(load(gptq_folder), tmp_path)
    model = offloaded(gptq_folder, device)
    if through_peft:
        model = PeftModel.from_pretrained(model, tmp_path)
    else:
        model.load_adapter(tmp_path)
    assert relative_error(logits(model), expected) < 1e-4


@pytest.mark.parametrize(
    "placement", [{"device_map": device_map("cpu", "disk")}, {"device_map": "auto", "max_memory": {"cpu": 60_000}}]
)
def test_disk_offload_is_refused(gptq_folder, tmp_path, placement):
    with pytest.raises(ValueError, match="does not offload to disk"):
        load(gptq_folder, offload_folder=tmp_path, **placement)


@pytest.mark.parametrize("source", ["dense_folder", "gptq_folder"])
def test_auto_plans_with_the_packed_size(request, source):
    folder = request.getfixturevalue(source)
    room = dense_model().get_memory_footprint() // 2
    model = load(folder, device_map="auto", max_memory={"cpu": room})
    assert model.get_memory_footprint() < room and torch.equal(logits(model), logits(load(folder)))


def test_one_dense_weight_is_held_at_a_time(dense_folder, monkeypatch):
    tensors, held = [], []
    stock = Loader.read

    def read(*args):
        tensor = stock(*args)
        tensors.append(weakref.ref(tensor))
        held.append(sum(each() is not None for each in tensors))
        return tensor

    monkeypatch.setattr(Loader, "read", read)
    load(dense_folder)
    assert held == [1] * 14


@needs_gpu
def test_peak_cuda_memory_stays_near_the_checkpoints_size(tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "num_hidden_layers": 16}
    dense_model(**sizes).half().save_pretrained(tmp_path / "dense")
    load(tmp_path / "dense", device_map="cuda").save_pretrained(tmp_path / "gptq")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    load(tmp_path / "gptq", device_map="cuda")
    assert torch.cuda.max_memory_allocated() - before < 1.15 * (tmp_path / "gptq/model.safetensors").stat().st_size


@pytest.mark.parametrize("placement", ["cpu", "auto"])
def test_the_kernels_are_asked_for_before_any_weight_is_read(gptq_folder, monkeypatch, placement):
    def no_compiler(device):
        raise LookupError("no compiler")

    monkeypatch.setattr(library, "find", no_compiler)
    monkeypatch.delattr(Loader, "other_tensors")
    with pytest.raises(LookupError, match="no compiler"):
        load(gptq_folder, device_map=placement)
