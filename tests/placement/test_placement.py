"""Device maps, and the memory that loading takes."""

import json
from collections import Counter

import pytest
import torch
from transformers import PreTrainedModel
from transformers.integrations.accelerate import compute_module_sizes, expand_device_map

from benchmarks.models import build_dense
from benchmarks.shapes import LLAMA, config_of
from hf_exq import ExqConfig, patching
from hf_exq.loading.loader import module_devices, packing_order
from hf_exq.ops.launch import library
from hf_exq.ops.layout import to_kernel
from hf_exq.plugin.quantizer import ExqQuantizer
from hf_exq.quantize.rounding import round_to_nearest
from tests.adapters.files import save_adapter, with_load_adapter
from tests.calibration.test_calibration import texts
from tests.conftest import needs_gpu
from tests.engine.models import unfused_logits
from tests.loading.files import editing_tensors
from tests.memory import PeakMemory, dense_weights_memory
from tests.models import dense_model, load, logits, relative_error, save_tokenizer, token_ids
from tests.placement.allocator import MIB, CudaAllocator

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")


class Planned(Exception):
    pass


def ignore_devices(*args, **kwargs):
    patching.require("loading.device_maps")


def planned(folder, pins=False, **options):
    """The quantizer's plan, the device map and each module's expected bytes, for GPUs that need not exist."""

    def stop(model, state, files, config):
        raise Planned(model.hf_quantizer.plan, config.device_map, compute_module_sizes(model)[0])

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Planned) as stopped:
        patch.setattr(ExqQuantizer, "validate_environment", ignore_devices)
        patch.setattr(torch.cuda, "is_available", lambda: pins)
        patch.setattr(PreTrainedModel, "_load_pretrained_model", staticmethod(stop))
        load(folder, **({"device_map": "auto"} | options))
    return stopped.value.args


def check_planned_sizes(folder, **options):
    sizes = planned(folder, max_memory={"cpu": "1GB"}, **options)[2]
    assert sizes == compute_module_sizes(load(folder, **options))[0]


def test_the_plan_has_the_exact_sizes_of_producers_checkpoints(shared):
    for folder in (shared / "checkpoints").glob("*/model"):
        check_planned_sizes(folder)


@pytest.mark.parametrize("options", [{}, {"bits": 8, "group_size": 48}, {"group_size": -1, "quantize_head": True}])
def test_the_plan_has_the_exact_sizes_of_a_dense_checkpoint(dense_folder, options):
    check_planned_sizes(dense_folder, options=ExqConfig(calibration=None, **options))


@pytest.mark.parametrize("pickled", [False, True])
def test_the_plan_has_the_exact_sizes_where_the_settings_do_not_tell(gptq_copy, pickled):
    with editing_tensors(gptq_copy) as tensors:
        name = "model.layers.0.mlp.down_proj"
        tensors[f"{name}.g_idx"] = torch.arange(128, dtype=torch.int32) % 4
        tensors[f"{name}.scales"] = tensors[f"{name}.scales"].float() / 3
        tensors[f"{name}.bias"] = torch.ones(64)
    if pickled:
        torch.save(tensors, gptq_copy / "pytorch_model.bin")
        (gptq_copy / "model.safetensors").unlink()
    check_planned_sizes(gptq_copy)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """The folders of a dense model of 16 blocks and of its GPTQ form, and the bytes that it holds once loaded."""
    dense, gptq = tmp_path_factory.mktemp("deep"), tmp_path_factory.mktemp("deep_gptq")
    dense_model(hidden_size=128, head_dim=32, num_hidden_layers=16).save_pretrained(dense)
    save_tokenizer(dense)
    model = load(dense)
    model.save_pretrained(gptq)
    return {"dense": dense, "gptq": gptq, "bytes": model.get_memory_footprint()}


def held_by(model, device_map):
    held = Counter()
    for name, place in expand_device_map(device_map, [name for name, _ in model.named_parameters()]).items():
        held[place] += model.get_parameter(name).nbytes
    return held


@pytest.mark.parametrize("source", ["dense", "gptq"])
def test_a_model_that_fits_packed_is_not_offloaded(deep, source):
    room = int(1.25 * deep["bytes"])
    assert set(planned(deep[source], max_memory={0: room, "cpu": "1GB"})[1].values()) == {0}
    assert not any(
        each.is_meta for each in load(deep[source], device_map="auto", max_memory={"cpu": room}).parameters()
    )


@pytest.mark.parametrize("strategy", ["auto", "sequential", "balanced_low_0"])
def test_each_device_is_filled_up_to_its_limit(deep, strategy):
    model, limit = load(deep["gptq"]), deep["bytes"] // 4
    held = held_by(model, planned(deep["gptq"], device_map=strategy, max_memory=dict.fromkeys((0, 1, "cpu"), limit))[1])
    assert held["disk"] and all(0.3 * limit < held[place] <= limit for place in (0, 1, "cpu"))
    assert held[0] + model.lm_head.weight.nbytes <= 0.9 * limit  # offloaded layers come back here


@pytest.mark.parametrize("source", ["dense", "gptq"])
def test_loading_and_running_stay_under_max_memory(deep, source, caplog):
    limit, ids = deep["bytes"] // 2, torch.tensor([[5, 7]])
    expected = unfused_logits(load(deep[source]), ids)
    with PeakMemory() as memory:
        model = load(deep[source], device_map="auto", max_memory={"cpu": limit})
        assert torch.equal(logits(model, ids), expected) and memory.peak <= limit
    assert set(model.hf_device_map.values()) == {"cpu", "disk"} and "too few" not in caplog.text


@pytest.mark.parametrize(
    "calibration", [None, "self", texts(), "thorough"], ids=["rounding", "self", "texts", "thorough"]
)
def test_the_estimate_of_working_memory_is_above_the_peak_and_near_it(dense_folder, calibration, caplog):
    options = {"options": ExqConfig(calibration=calibration)}
    with PeakMemory() as memory:
        load(dense_folder, **options)
    roomy = planned(dense_folder, max_memory={"cpu": 2 * memory.peak}, **options)[1]
    assert set(roomy.values()) == {"cpu"} and "too few" not in caplog.text
    tight = planned(dense_folder, max_memory={"cpu": memory.peak - 1}, **options)[1]
    assert "disk" in tight.values() or "too few" in caplog.text


def test_a_host_that_is_too_small_does_not_undo_the_plan_for_the_gpu(deep, caplog):
    limit = deep["bytes"] // 2
    held = held_by(load(deep["gptq"]), planned(deep["gptq"], max_memory={0: limit, "cpu": 1000})[1])
    assert 0.5 * limit < held[0] < 0.8 * limit and "on the CPU are too few" in caplog.text and "GPU" not in caplog.text


def test_a_layer_that_its_gpu_has_no_room_to_pack_is_packed_on_the_host(deep):
    plan, device_map, _ = planned(deep["dense"], max_memory={0: deep["bytes"] // 4, "cpu": "1GB"})
    assert {expand_device_map(device_map, [name])[name] for name in plan.packed_on_host} == {0}
    assert not planned(deep["dense"], max_memory={0: "1GB"})[0].packed_on_host


@pytest.mark.parametrize("calibration", ["self", texts(300)], ids=["self", "texts"])
def test_a_gpu_keeps_room_to_calibrate_or_the_load_is_refused(deep, calibration):
    def on_gpu(limit):
        options = ExqConfig(calibration=calibration)
        return planned(deep["dense"], options=options, max_memory={0: limit, "cpu": "1GB"})[1]

    outcomes = []
    for limit in range(2 * deep["bytes"], 15 * deep["bytes"], 3 * deep["bytes"] // 4):
        try:
            outcomes.append(frozenset(on_gpu(limit).values()))
        except ValueError as error:
            assert "GPU 0" in str(error) and "calibration=None" in str(error)
            outcomes.append("refused")
        if outcomes[-1] == {0}:
            break
    assert list(dict.fromkeys(outcomes)) == ["refused", {0, "cpu"}, {0}]


def test_an_8b_has_a_plan_to_be_calibrated_thoroughly_on_an_8_gb_card(tmp_path):
    """The weights are a hole in a sparse file, since a plan reads only the header."""
    (config := config_of(LLAMA, tiny=False)).save_pretrained(tmp_path)
    header, end = {}, 0
    for name, each in build_dense(config, "meta").state_dict().items():
        header[name] = {"dtype": "BF16", "shape": each.shape, "data_offsets": [end, end := end + each.nbytes]}
    with open(tmp_path / "model.safetensors", "wb") as file:
        file.write(len(text := json.dumps(header).encode()).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    options = {"options": ExqConfig(calibration="thorough"), "max_memory": {0: "7GB", "cpu": "12GB"}}
    assert set(planned(tmp_path, **options)[1].values()) == {0, "cpu"}


def test_one_dense_weight_is_held_at_a_time(tmp_path):
    dense = dense_model().bfloat16()
    dense.save_pretrained(tmp_path)
    with dense_weights_memory() as memory:
        load(tmp_path, dtype=torch.float32)
    assert memory.peak == dense.model.layers[0].mlp.up_proj.weight.nbytes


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

    monkeypatch.setattr(library, "find_cuda", no_compiler)
    with PeakMemory() as memory, pytest.raises(LookupError, match="no compiler"):
        load(gptq_folder, device_map=placement)
    assert memory.peak < 2000  # the constructor makes a few tiny tensors, but the embedding alone has 24 kB


def save_wasteful(folder, blocks):
    """Packed, the MLP's layers take just over 1 MiB, and so the 2 MiB blocks that their codes have left."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 256, "num_hidden_layers": blocks}
    dense_model(**sizes).half().save_pretrained(folder)


def test_the_plan_allows_for_the_cuda_allocators_whole_blocks(tmp_path):
    save_wasteful(tmp_path, blocks=6)
    model = load(tmp_path)
    for limit in (30 * MIB, 44 * MIB):
        plan, device_map, sizes = planned(tmp_path, max_memory={0: limit, "cpu": "4GB"})
        devices, kept = module_devices(plan, device_map), []
        on_gpu = [name for name in packing_order(model, plan, devices) if devices[name] == 0]
        with CudaAllocator() as memory:
            for name in on_gpu:
                if name in plan.packed_on_host:
                    kept.append(torch.empty(sizes[name], dtype=torch.uint8))
                else:
                    shape = model.get_submodule(name).layout[1::-1]
                    kept.append(to_kernel(round_to_nearest(torch.ones(shape, dtype=torch.float16), 4, 128)))
        assert 0.4 * limit < memory.peak <= limit


@needs_gpu
@pytest.mark.parametrize("calibration", [None, "self"])
def test_peak_cuda_memory_stays_under_max_memory(tmp_path, calibration):
    save_wasteful(tmp_path, blocks=12)
    limit, options = (800 if calibration else 30) << 20, ExqConfig(calibration=calibration)
    logits(load(tmp_path, device_map=0))  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    logits(load(tmp_path, options=options, device_map="auto", max_memory={0: limit, "cpu": "4GB"}))
    assert torch.cuda.max_memory_allocated() - before <= limit


@needs_two_gpus
@pytest.mark.parametrize("current", [0, 1])
@pytest.mark.parametrize("places", [(0, 1), (1, 0), (1, 1), (1, "cpu")], ids=str)
def test_layers_on_two_cuda_devices_whatever_the_current_one(gptq_folder, tmp_path, current, places):
    expected = save_adapter(load(gptq_folder), tmp_path)
    first = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb"], places[0])
    device_map = first | {"lm_head": places[0], "model.layers.1": places[1]}
    with torch.cuda.device(current):
        model = with_load_adapter(load(gptq_folder, dtype=torch.float16, device_map=device_map), tmp_path)
        assert relative_error(logits(model), expected) < 6e-3
        output = model.generate(token_ids(model), max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
        assert torch.cuda.current_device() == current
    assert relative_error(output.logits[-1].cpu(), logits(model, output.sequences)[:, -2]) < 6e-3
