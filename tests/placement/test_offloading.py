"""Layers on the host or the disk: they stay there, and compute as resident ones do."""

import copy
import gc
import multiprocessing
import os
import signal
from unittest import mock

import pytest
import torch
from peft import PeftModel

import hf_exq
from hf_exq import ExqConfig
from hf_exq.nn.stock import NOT_ON_ONE_DEVICE
from tests.adapters.cases import CASES, add
from tests.adapters.files import ENTRY_POINTS, save_adapter
from tests.engine.models import stock_path, unfused_logits
from tests.kernels import kernels  # noqa: F401
from tests.loading.files import editing_tensors
from tests.models import dense_model, dense_twin, load, logits, quant_layers, relative_error, token_ids
from tests.placement.offloading import ALL_WEIGHTS, device_map, offloaded

pytestmark = pytest.mark.filterwarnings("ignore:Attempting to save a model with offloaded")


@pytest.fixture(params=["cpu", "disk"])
def place(request):
    return request.param


@pytest.fixture(scope="module")
def gptq_logits(gptq_folder):
    return unfused_logits(load(gptq_folder))


def contents(folder):
    return {path: path.read_bytes() if path.is_file() else None for path in folder.rglob("*")}


def test_an_offloaded_model_runs_and_saves(shared, tmp_path, device, place):
    folder = shared / "checkpoints/gptq_v1_asym_actorder_g32/model"
    expected = logits(load(folder, dtype=torch.float32))
    model = offloaded(folder, device, place)
    assert relative_error(logits(model), expected) < 1e-4
    assert all(layer.qweight.is_meta and layer.order.is_meta for layer in quant_layers(model.model.layers[1]).values())
    model.save_pretrained(tmp_path, max_shard_size="300kB")
    assert torch.equal(logits(load(tmp_path)), expected)
    with pytest.raises(ValueError, match="offloaded"):
        model.dequantize()


@pytest.mark.parametrize(
    ("model_type", "settings", "options"),
    [
        ("qwen2", {"tie_word_embeddings": True}, {}),
        ("llama", {"tie_word_embeddings": True}, {"quantize_head": True}),
        ("gpt2", {"tie_word_embeddings": True}, {}),
        ("mixtral", {"num_local_experts": 3}, {}),
    ],
)
def test_a_whole_model_on_disk(tmp_path, model_type, settings, options):
    dense_model(model_type, **settings).save_pretrained(tmp_path / "dense", max_shard_size="100kB")
    arguments = {"options": ExqConfig(calibration=None, **options), "dtype": torch.bfloat16}
    expected = unfused_logits(load(tmp_path / "dense", **arguments))
    model = load(tmp_path / "dense", device_map={"": "disk"}, **arguments)
    assert torch.equal(logits(model), expected) and all(parameter.is_meta for parameter in model.parameters())
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(unfused_logits(load(tmp_path / "saved")), expected)


def test_a_bias_that_the_model_was_built_without(gptq_copy, gptq_logits, place):
    with editing_tensors(gptq_copy) as tensors:
        tensors["model.layers.1.mlp.down_proj.bias"] = torch.ones(64)
    expected = unfused_logits(load(gptq_copy))
    assert torch.equal(logits(offloaded(gptq_copy, "cpu", place)), expected) and not torch.equal(expected, gptq_logits)


def test_layers_come_back_to_the_kernels_and_the_fused_step_is_declined_once(kernels, gptq_folder, place, caplog):  # noqa: F811
    model = offloaded(gptq_folder, kernels.device, place, ALL_WEIGHTS[1:], torch.float16)
    with mock.patch.object(kernels, "call", wraps=kernels.call) as call:
        output = model.generate(token_ids(model, 1), max_new_tokens=4, output_logits=True, return_dict_in_generate=True)
    matmuls = [each.args for each in call.call_args_list if each.args[0].startswith("exq_matmul")]
    assert len(matmuls) == 4 * 14
    assert not any(queue.overlap for _, queue, _ in matmuls)  # the weights' copy may still be under way
    expected = logits(dense_twin(load(gptq_folder)), output.sequences)[:, -5:-1]
    assert relative_error(torch.stack(output.logits, 1).cpu(), expected) < 6e-3
    assert caplog.text.count("running unfused") == 1 and NOT_ON_ONE_DEVICE in caplog.text


CACHES = {
    "default": lambda config: {},
    "offloaded": lambda config: {"cache_implementation": "offloaded"},
    "8 bits": lambda config: {"past_key_values": hf_exq.QuantizedKVCache(config, bits=8)},
    "4 bits": lambda config: {"past_key_values": hf_exq.QuantizedKVCache(config, bits=4)},
}


@pytest.mark.parametrize("kind", CACHES)
def test_caches(gptq_folder, device, place, kind):
    def generate(model):
        cache = CACHES[kind](model.config)
        settings = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(token_ids(model), **settings, **cache).logits)

    with stock_path(resident := load(gptq_folder, device_map=device)):
        assert torch.equal(generate(offloaded(gptq_folder, device, place)), generate(resident))


def test_models_share_an_offload_folder_and_leave_nothing_in_it(dense_folder, gptq_folder, gptq_logits, tmp_path):
    before = contents(gptq_folder)
    model, other = (offloaded(each, "cpu", "disk", offload_folder=tmp_path) for each in (gptq_folder, dense_folder))
    twin = copy.deepcopy(model)
    del model, other
    gc.collect()
    assert torch.equal(logits(twin), gptq_logits) and len(list(tmp_path.iterdir())) == 1
    del twin
    gc.collect()
    assert not contents(tmp_path) and contents(gptq_folder) == before


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_the_layers_of_a_killed_process_are_removed_by_the_next_load(gptq_folder, tmp_path):
    def die_holding_a_model():
        torch.set_num_threads(1)  # a fork has no thread pool
        _model = offloaded(gptq_folder, "cpu", "disk", offload_folder=tmp_path)
        os.kill(os.getpid(), signal.SIGKILL)

    process = multiprocessing.get_context("fork").Process(target=die_holding_a_model)
    process.start()
    process.join()
    left = list(tmp_path.rglob("*.dat"))
    offloaded(gptq_folder, "cpu", "disk", offload_folder=tmp_path)
    assert left and not any(path.exists() for path in left)


@pytest.mark.parametrize("inside", [".", "offload"])
def test_an_offload_folder_in_the_checkpoint_is_refused(gptq_copy, inside):
    before = contents(gptq_copy)
    with pytest.raises(ValueError, match="offload_folder outside"):
        offloaded(gptq_copy, "cpu", "disk", offload_folder=gptq_copy / inside)
    assert contents(gptq_copy) == before


def offloaded_names(model):
    names = (name for name, parameter in model.named_parameters() if parameter.is_meta)
    return {name.removeprefix("base_model.model.").replace(".base_layer", "") for name in names}


@pytest.mark.parametrize("entry", ["PeftModel", "load_adapter", "from_pretrained"])
def test_an_adapter_leaves_the_layers_where_they_are(gptq_folder, tmp_path, device, place, entry):
    expected, before = save_adapter(load(gptq_folder), tmp_path), contents(gptq_folder)
    model = ENTRY_POINTS[entry](gptq_folder, tmp_path, device_map=device_map(device, place))
    assert relative_error(logits(model), expected) < 1e-4
    assert offloaded_names(model) == offloaded_names(offloaded(gptq_folder, device, place))
    assert model.hf_device_map == device_map(device, place) and contents(gptq_folder) == before


@pytest.mark.parametrize("case", ["DoRA", "LoRA bias", "modules_to_save", "embedding, head and linears"])
def test_kinds_of_adapter(gptq_folder, gptq_logits, tmp_path, device, place, case):
    expected = save_adapter(load(gptq_folder), tmp_path, CASES[case])
    model = PeftModel.from_pretrained(
        offloaded(gptq_folder, device, place, ALL_WEIGHTS), tmp_path, low_cpu_mem_usage=True
    )
    assert relative_error(logits(model), expected) < 1e-4
    if case in ("LoRA bias", "embedding, head and linears"):
        with pytest.raises(ValueError, match="which is offloaded|has no bias"):
            model.merge_and_unload()
    with model.disable_adapter():
        assert relative_error(logits(model), gptq_logits) < 1e-4


def test_a_new_adapter_trains_saves_and_unloads(gptq_folder, gptq_logits, tmp_path, device, place):
    model, twin = add(offloaded(gptq_folder, device, place)), add(dense_twin(load(gptq_folder)))
    for each in (model, twin):
        each(input_ids=token_ids(each), labels=token_ids(each)).loss.backward()
    gradients = {name: each.grad for name, each in twin.named_parameters() if each.requires_grad}
    assert max(relative_error(model.get_parameter(name).grad.cpu(), each) for name, each in gradients.items()) < 1e-4
    model.save_pretrained(tmp_path)
    assert relative_error(logits(PeftModel.from_pretrained(load(gptq_folder), tmp_path)), logits(twin)) < 1e-4
    assert relative_error(logits(model.unload()), gptq_logits) < 1e-4


def _with_another_embedding(base):
    base.get_input_embeddings().weight.data.mul_(2)
    return CASES["embedding"](base)


@pytest.mark.parametrize("build", [CASES["trainable tokens"], _with_another_embedding])
def test_an_adapter_that_changes_an_offloaded_weight_is_refused(gptq_folder, gptq_logits, tmp_path, place, build):
    save_adapter(load(gptq_folder), tmp_path, build)
    model = offloaded(gptq_folder, "cpu", place, ALL_WEIGHTS)
    with pytest.raises(ValueError, match="embed_tokens.* offloaded"):
        PeftModel.from_pretrained(model, tmp_path)
    assert torch.equal(logits(model), gptq_logits) and model.hf_device_map
