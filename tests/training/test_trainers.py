"""Trainer and DDP on the fused step."""

import pytest
import torch

from tests.parallel import jobs
from tests.parallel.checkpoints import save_dense
from tests.parallel.ranks import Ranks
from tests.parallel.test_training import largest_error
from tests.parallel.training import adapted, by_hand, with_trainer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
    return save_dense(tmp_path_factory.mktemp("dense"), num_hidden_layers=2, **sizes)


def in_bf16(folder, device, **settings):
    return adapted(folder, device, torch.bfloat16, **settings)


def test_trainer_follows_the_loss_in_fp32(kernels, folder, tmp_path, launches):
    device = kernels.device.type
    losses, *_ = with_trainer(folder, device, tmp_path, build=in_bf16, bf16=True, gradient_checkpointing=True)
    assert launches["exq_rotate"]
    expected, *_ = with_trainer(folder, device, tmp_path)
    assert expected[-1] < expected[0] - 0.1
    assert losses == pytest.approx(expected, abs=0.01)


@pytest.mark.usefixtures("fused_throughout")
def test_a_resumed_run_goes_on_with_the_same_dropout(kernels, folder, tmp_path):
    def run(output, resume=None, **settings):
        options = {"build": lambda *where: in_bf16(*where, lora_dropout=0.3), "bf16": True} | settings
        return with_trainer(folder, kernels.device.type, tmp_path / output, None, resume, **options)[1]

    straight, resumed = run("straight"), run("resumed", tmp_path / "straight/checkpoint-2")
    (tmp_path / "straight/checkpoint-2/rng_state.pth").unlink()
    with_other_masks = run("other", tmp_path / "straight/checkpoint-2")
    # FlashAttention's backward adds in no fixed order.
    limit = 0 if kernels.device.type == "cpu" else 0.1 * largest_error(with_other_masks, straight)
    assert largest_error(resumed, straight) <= limit < largest_error(with_other_masks, straight)


def on_kernels(*arguments, **options):
    return jobs.on_kernels(by_hand, *arguments, dtype=torch.bfloat16, **options)


@pytest.mark.slow
def test_ddp_takes_the_fused_step_and_fsdp_says_why_not(folder, device):
    expected, _ = by_hand(folder, device)
    limit, pair = 1.5 * largest_error(on_kernels(folder, device)[0][0], expected), Ranks(2, device)
    try:
        for how, options in ("ddp", {}), ("ddp", {"find_unused_parameters": True}), ("fsdp", {}):
            for (changes, _), launched, logged in pair.run(on_kernels, folder, device, how, "reentrant", **options):
                assert ("exq_rotate" in launched) == (how == "ddp") != any("FSDP" in line for line in logged)
                assert largest_error(changes, expected) < limit
    finally:
        pair.stop()
