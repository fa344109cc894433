"""A folder's GGUF adapter gives the logits of the PEFT adapter that it was saved from."""

import copy

import pytest

from hf_exq.serve.adapters.folders import adapter_names, find_adapter
from hf_exq.serve.adapters.store import FolderStore
from tests.adapters.cases import add
from tests.engine.model.architectures.models import text_model
from tests.models import dense_twin
from tests.scheduler.running import assert_right, dispatcher, job, run, words

pytestmark = pytest.mark.usefixtures("small_steps", "no_waiting")


def test_it_is_served_from_its_factors_and_a_damaged_one_is_named(kernels, tmp_path):
    model, root = text_model(kernels, "llama"), tmp_path.resolve()
    model.config.quantization_config.speculate = False
    tuned = add(copy.deepcopy(dense_twin(model)), use_rslora=True, rank_pattern={"k_proj": 2})
    tuned.save_pretrained(root / "own", quantization_format="gguf")
    (root / "cut").mkdir()
    (root / "cut/adapter.gguf").write_bytes((root / "own/adapter.gguf").read_bytes()[:-64])
    assert adapter_names(root) == ["cut", "own"]
    jobs, store = [job(words(5, 0), 3, adapter=find_adapter(root, "own"))], FolderStore(model)
    with dispatcher(model, store=store) as running:
        assert_right(tuned, jobs, run(running, jobs))
    assert not hasattr(model, "peft_config")
    with pytest.raises(ValueError, match=r"'cut' cannot be loaded\. cut/adapter\.gguf is truncated"):
        store.read(find_adapter(root, "cut"), [])
