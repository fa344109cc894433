"""GGUF files that are too large for their GPU."""

import pytest
import torch
from gguf import GGMLQuantizationType as Type

from tests.kernels import kernels  # noqa: F401
from tests.loading.gguf_files import MIXED, write_gguf
from tests.models import load, logits
from tests.placement.test_pinning import pinned_names, small_gpu  # noqa: F401


@pytest.fixture
def folders(tmp_path, is_tied):
    write_gguf(path := tmp_path / "m.gguf", types=dict.fromkeys(MIXED, Type.Q4_0), is_tied=is_tied)
    return {"llama": {"packed": path, "limit": load(path, dtype=torch.float16).get_memory_footprint()}}


@pytest.mark.parametrize("is_tied", [False, True])
def test_the_embedding_is_pinned_first_unless_it_is_the_head(small_gpu, is_tied):  # noqa: F811
    model, whole = small_gpu("llama")
    assert pinned_names(model) and ("model.embed_tokens" in pinned_names(model)) != is_tied
    assert (model.lm_head.qweight is model.model.embed_tokens.qweight) == is_tied
    assert torch.equal(logits(model), logits(whole))
