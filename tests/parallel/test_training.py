"""Two ranks under DDP or FSDP2 train as one process does on the same batches."""

import functools
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate.utils import compare_versions
from peft import LoraConfig, PeftModel
from safetensors.torch import load_file
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy

from hf_exq import ExqConfig
from hf_exq.engine.generation import loop
from hf_exq.nn.linear import PackedLayer
from tests import trainers
from tests.adapters.cases import randomize
from tests.models import load, logits, relative_error
from tests.parallel import jobs, training
from tests.parallel.checkpoints import save_dense
from tests.parallel.training import adapted, by_hand, launched, shard, with_trainer

BF16 = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
RAM_EFFICIENT = {"cpu_ram_efficient_loading": True}


def largest_error(actual, expected):
    assert actual.keys() == expected.keys()
    return max(relative_error(actual[key], expected[key].float()) for key in expected)


@pytest.fixture(params=["mixture", "act_order"])
def folder(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize("checkpointing", ["not reentrant", "reentrant", None])
@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_a_loop_of_ones_own(pair, folder, how, checkpointing):
    expected, size = by_hand(folder, pair.device)
    for changes, held in pair.run(by_hand, folder, pair.device, how, checkpointing):
        assert largest_error(changes, expected) < 1e-3
        assert held == size if how == "ddp" else 0.5 * size <= held <= 0.6 * size  # Five experts are padded to six.


OPTIONS = {
    "DoRA": {"settings": {"use_dora": True}},
    "a trained head and biases": {"settings": {"modules_to_save": ["lm_head"], "bias": "all"}},
    "kept after the forward": {"reshard_after_forward": False},
    "offloaded": {"offload_policy": CPUOffloadPolicy(pin_memory=False)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_other_adapters_and_options_of_fsdp(pair, act_order, name):
    expected, _ = by_hand(act_order, pair.device, settings=OPTIONS[name].get("settings"))
    for changes, _ in pair.run(by_hand, act_order, pair.device, "fsdp", **OPTIONS[name]):
        assert largest_error(changes, expected) < 1e-3


def test_more_ranks_than_a_tensor_has_rows(groups, act_order):
    """An act-order layer's order has two rows."""
    expected, size = by_hand(act_order, "cpu")
    for changes, held in groups(4).run(by_hand, act_order, "cpu", "fsdp"):
        assert largest_error(changes, expected) < 1e-3
        assert held == size / 4


@pytest.mark.parametrize("how", ["fsdp", "ddp"])
def test_training_in_bf16_on_the_kernels(pair, mixture, how):
    expected, _ = by_hand(mixture, pair.device)
    options = {"mp_policy": BF16} if how == "fsdp" else {}
    (alone, _), *_ = jobs.on_kernels(by_hand, mixture, pair.device, dtype=torch.bfloat16)
    for (changes, _), kernels, _ in pair.run(
        jobs.on_kernels, by_hand, mixture, pair.device, how, "not reentrant", torch.bfloat16, **options
    ):
        assert any("matmul" in name for name in kernels)
        assert largest_error(changes, expected) < 1.5 * largest_error(alone, expected)


def seen_in_forward(folder, device, policy):
    """Returns the logits before and after sharding, and how many layers ran on packed tensors that were exact."""
    model = load(folder, dtype=policy.param_dtype, device_map=device)
    exact = []
    for layer in filter(lambda each: isinstance(each, PackedLayer), model.modules()):
        tensors = {name: each.clone() for name, each in layer.named_parameters() if name != "bias"}

        def check(layer, _, tensors=tensors):
            inside = {name: getattr(layer, name) for name in tensors}
            exact.append(all(each.dtype == torch.int32 and each.equal(tensors[name]) for name, each in inside.items()))

        layer.register_forward_pre_hook(check)
    expected, count = logits(model), len(exact)
    return logits(shard(model, mp_policy=policy)), expected, exact[count:]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_mixed_precision_policy_leaves_the_packed_weights_exact(pair, folder, dtype):
    for actual, expected, exact in pair.run(seen_in_forward, folder, pair.device, MixedPrecisionPolicy(dtype)):
        assert len(exact) >= 7 and all(exact)
        assert torch.equal(actual, expected)


LAUNCHES = {
    "FSDP2 from the first rank": RAM_EFFICIENT | {"activation_checkpointing": True},
    "DDP": None,
    "FSDP2": {},
    "FSDP2 with sharded checkpoints": {"state_dict_type": "SHARDED_STATE_DICT"},
}


def with_other_factors(folder, device):
    """Returns a model that matches a run only if its checkpoint is read."""
    randomize(model := adapted(folder, device), "default", seed=1)
    return model


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    return functools.cache(lambda folder, device: with_trainer(folder, device, tmp_path_factory.mktemp("alone")))


@pytest.mark.parametrize("name", LAUNCHES)
def test_trainer_trains_saves_and_resumes(pair, folder, one_process, tmp_path, name):
    fsdp, (losses, expected, (size, _)) = LAUNCHES[name], one_process(folder, pair.device)
    checkpoints = {"gradient_checkpointing": not fsdp}
    if "first rank" in name and compare_versions("accelerate", "<", "1.16"):
        with pytest.raises(pytest.fail.Exception, match="needs accelerate 1.16"):
            pair.run(with_trainer, folder, pair.device, tmp_path, fsdp, **checkpoints)
        return
    results = pair.run(with_trainer, folder, pair.device, tmp_path, fsdp, **checkpoints)
    for rank, (own_losses, parameters, (loaded, held)) in enumerate(results):
        assert own_losses == pytest.approx(losses, rel=1e-3)
        assert largest_error(parameters, expected) < 1e-3
        assert loaded == (0 if rank and name == "FSDP2 from the first rank" else size)
        assert held == size if fsdp is None else held <= 0.6 * size

    resume = tmp_path / "checkpoint-2"
    for _, parameters, _ in pair.run(
        with_trainer, folder, pair.device, tmp_path / "again", fsdp, resume, with_other_factors, **checkpoints
    ):
        assert largest_error(parameters, results[0][1]) < 1e-5
    if "sharded" not in name:  # Trainer then writes no adapter.
        saved = PeftModel.from_pretrained(load(folder), tmp_path / "checkpoint-4", is_trainable=True)
        assert largest_error(training.trained(saved), results[0][1]) == 0


def calibrated(folder, device):
    return training.add(load(folder, options=ExqConfig(group_size=64), device_map=device), **training.TARGETS)


def with_dora(folder, device):
    return adapted(folder, device, use_dora=True)


def with_saved_adapter(folder, device):
    return PeftModel.from_pretrained(load(folder, device_map=device), folder / "adapter", is_trainable=True)


def through_transformers(folder, device):
    (model := load(folder, device_map=device)).add_adapter(LoraConfig(**training.TARGETS))
    randomize(model, "default")
    return model


@pytest.mark.parametrize("build", [with_saved_adapter, with_dora, through_transformers, calibrated])
def test_only_the_first_rank_needs_the_weights(pair, act_order, wide, tmp_path, build):
    """The act-order checkpoint's sizes are not known from its headers."""
    folder = wide if build is calibrated else act_order
    adapted(folder, "cpu").save_pretrained(folder / "adapter")
    options = {"build": build, "max_steps": 2}
    _, expected, _ = with_trainer(folder, pair.device, tmp_path / "alone", **options)
    results = pair.run(with_trainer, folder, pair.device, tmp_path, RAM_EFFICIENT, **options)
    assert [loaded > 0 for _, _, (loaded, _) in results] == [True, False]
    assert largest_error(results[1][1], expected) < 1e-3
    assert len(load_file(tmp_path / "checkpoint-2/adapter_model.safetensors")) == len(expected)


def test_fsdp1_is_refused_with_the_name_of_fsdp2(pair, wide, tmp_path):
    for message in pair.errors(with_trainer, wide, pair.device, tmp_path, {"version": 1, "sync_module_states": False}):
        assert "FSDP1 cannot shard" in message and "Use FSDP2" in message


def grpo(folder, device, output, fsdp):
    """Returns the adapter's change, the answers, and how many generations took the engine's loop."""
    with launched(device, fsdp) as arguments, mock.patch.object(loop, "generate", wraps=loop.generate) as ours:
        model = adapted(folder, device, torch.bfloat16)
        start, answers, generate = training.trained(model), [], model.generate
        model.generate = lambda **inputs: answers.append(generate(**inputs)) or answers[-1]
        trainers.grpo_trainer(model, output, max_steps=2, **arguments).train()
        return training.changes(start, training.trained(model)), [each.cpu() for each in answers], ours.call_count


@pytest.fixture(scope="module")
def lettered(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    return save_dense(tmp_path_factory.mktemp("lettered"), num_hidden_layers=1, **sizes, **trainers.LETTERS)


@pytest.mark.parametrize("fsdp", [None, {}], ids=["DDP", "FSDP2"])
def test_grpo_keeps_the_ranks_on_one_adapter(pair, lettered, tmp_path, fsdp):
    results = pair.run(jobs.on_kernels, grpo, lettered, pair.device, tmp_path, fsdp)
    (first, answers, in_our_loop), (second, other_answers, _) = (result for result, _, _ in results)
    assert in_our_loop == (2 if fsdp is None else 0)
    assert not torch.equal(answers[0], other_answers[0])
    assert all(each.any() for each in first.values()) and largest_error(first, second) == 0


def sft(folder, device, output, fsdp=None, **settings):
    with launched(device, fsdp) as arguments:
        model, size = adapted(folder, device), training.rank_and_size()[1]
        start = training.trained(model)
        arguments |= {"max_steps": 2, "per_device_train_batch_size": 2 // size, "gradient_accumulation_steps": 2}
        trainers.trainer_of("SFT", model, output, trainers.chats(), arguments | settings | {"bf16": False}).train()
        return training.changes(start, training.trained(model))


@pytest.mark.parametrize("settings", [{"packing": True, "max_length": 100}, {}], ids=["packed", "padded"])
@pytest.mark.parametrize("fsdp", [RAM_EFFICIENT, None], ids=["FSDP2", "DDP"])
def test_sft_trainer_on_rows_of_mixed_lengths(pair, lettered, tmp_path, fsdp, settings):
    expected = sft(lettered, pair.device, tmp_path, **settings)
    for changes in pair.run(sft, lettered, pair.device, tmp_path, fsdp, **settings):
        assert largest_error(changes, expected) < 1e-3


SCRIPT = """
import sys
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from hf_exq import ExqConfig

arguments = TrainingArguments(sys.argv[2], max_steps=2, per_device_train_batch_size=2, use_cpu=True, ddp_backend="gloo")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=ExqConfig(calibration=None))
model = get_peft_model(model, LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM"))
rows = [{"input_ids": ids, "labels": ids} for ids in torch.arange(64).view(8, 8)]
Trainer(model, arguments, train_dataset=rows).train()
torch.save(model.state_dict(), f"{sys.argv[2]}/rank{arguments.process_index}.pt")
"""


@pytest.mark.slow
def test_torchrun_starts_an_ordinary_script(wide, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    ranks = [
        "--nproc-per-node",
        "2",
        "--rdzv-backend",
        "c10d",
        "--rdzv-endpoint",
        "127.0.0.1:0",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *ranks, tmp_path / "script.py", wide, tmp_path]
    root = str(Path(__file__).parents[2])
    paths = {"PYTHONPATH": os.pathsep.join([root, os.environ.get("PYTHONPATH", root)]), "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(command, env=os.environ | paths, check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt") for rank in range(2))
    assert all(torch.equal(first[key], second[key]) for key in first)
    assert all(each.any() for key, each in first.items() if "lora_B" in key)
