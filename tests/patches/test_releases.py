"""When upstream moves, only what needs the moved name is refused, and other models are left alone."""

import json
import subprocess
import sys
from importlib.metadata import version

import pytest
import torch

from tests.adapters.cases import add
from tests.models import dense_model, logits
from tests.patches.releases import NEW_ARGUMENTS, TOKENS, features

pytestmark = pytest.mark.slow

LOADS = {"PeftModel", "load_adapter", "hot-swap"}
ADAPTERS = LOADS | {"train", "target_parameters", "merge"}
# the name that is gone: the group that needs it, and the features that are refused
MOVES = {
    "transformers.modeling_utils:_get_resolved_checkpoint_files": ("loading", set(features(None))),
    "transformers.modeling_utils:_get_device_map": ("loading.device_maps", {"device map"}),
    "transformers.distributed.utils:_ensure_torch_distributed": ("tensor_parallel", set()),
    "transformers:PreTrainedModel.save_pretrained": ("saving", {"save"}),
    "transformers:GenerationMixin._sample": ("generation", set()),
    "transformers:PreTrainedModel._load_pretrained_model": ("adapters.loading.reading", {"load_adapter"}),
    "peft.utils.save_and_load:get_embedding_layer_name": ("adapters", ADAPTERS),
    "peft.utils.hotswap:hotswap_adapter": ("adapters.loading.entry_points", ADAPTERS),
    "peft.utils.save_and_load:_find_mismatched_keys": ("adapters.loading.filling", LOADS),
    "peft.tuners.tuners_utils:BaseTuner._inject_parameters": ("adapters.parameters", {"target_parameters"}),
    "peft.tuners.tuners_utils:check_adapters_to_merge": ("adapters.saving.merging", {"merge"}),
    "peft.tuners.lora.dora:DoraLinearLayer": ("adapters.running.training", set()),
    "peft.tuners.lora.layer:Linear": ("adapters.running.lora_forward", set()),
}
# These optional groups log a line each, and so does the loss's, which builds on the first.
LOGGED = {"generation": 2, "adapters.running.training": 1, "adapters.running.lora_forward": 1}
NEEDED_FOR_GGUF = {"loading", "saving", "adapters.loading.entry_points"}  # A line says what GGUF loses without these.


def write_models(folder):
    """4 bits hold these weights exactly, so the dense model's logits are ours too."""
    model = dense_model()
    for weight in model.model.layers.parameters():
        if weight.ndim == 2:
            weight.data = torch.randint(-8, 8, weight.shape) / 64
            weight.data[:, 0::32], weight.data[:, 1::32] = -8 / 64, 7 / 64
    model.save_pretrained(folder / "base")
    expected = {"base": logits(model, TOKENS)}
    adapted = add(model, target_modules=["q_proj", "v_proj"])
    adapted.peft_config["default"].base_model_name_or_path = str(folder / "base")
    adapted.save_pretrained(folder / "adapter")
    torch.save(expected | {"adapter": logits(adapted, TOKENS)}, folder / "expected.pt")


@pytest.fixture(scope="module")
def results(tmp_path_factory, pytestconfig):
    folder = tmp_path_factory.mktemp("releases")
    write_models(folder)
    command = [sys.executable, "-m", "tests.patches.releases", folder, NEW_ARGUMENTS, *MOVES]
    subprocess.run(command, cwd=pytestconfig.rootpath, check=True, timeout=600)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", MOVES)
def test_a_renamed_name(results, name):
    (group, refused), result = MOVES[name], results[name]
    assert result["dense"] == {}
    assert result["ours"].keys() == refused
    assert all(error.startswith("PatchError: hf-exq refuses") for error in result["ours"].values())
    logged = [line for line in result["log"] if "patches" in line and "GGUF" not in line]
    assert sum("GGUF" in line for line in result["log"]) == (group in NEEDED_FOR_GGUF)
    assert len(logged) == LOGGED.get(group, 0)
    facts = (repr(group), name.replace(":", ".").rpartition(".")[2], version("transformers"), version("peft"))
    for message in (*result["ours"].values(), *logged):
        assert all(fact in message for fact in facts), message


def test_new_arguments_are_passed_on(results):
    result = results[NEW_ARGUMENTS]
    assert (result["dense"], result["ours"], result["lost arguments"]) == ({}, {}, [])
