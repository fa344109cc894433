"""The chunked loss, and the logits that it defers."""

import copy
import io

import pytest
import torch
from accelerate.utils import convert_to_fp32

from hf_exq.training import loss
from hf_exq.training.parts.linears import Product
from tests.engine.models import slow_path_lines
from tests.models import relative_error
from tests.training.models import (
    adapted_case,
    assert_close,
    assert_trains_like_twin,
    gradients,
    gradients_of,
    padded,
)

fused = pytest.mark.usefixtures("fused_throughout")
VOCABULARY = 96


@pytest.fixture
def logit_rows(monkeypatch):
    """Lists how many rows of logits each of the head's products has."""
    rows, real = [], Product.forward

    def forward(product, *arguments):
        out = real(product, *arguments)
        rows.extend([len(out)] * (out.shape[1] == VOCABULARY))
        return out

    monkeypatch.setattr(Product, "forward", forward)
    return rows


@fused
@pytest.mark.parametrize("case", ["llama", "granite", "gemma2"])
def test_only_scored_positions_get_logits_a_chunk_at_a_time(kernels, monkeypatch, logit_rows, case):
    monkeypatch.setattr(loss, "CHUNK_BYTES", 2 * VOCABULARY * 8)
    pair = adapted_case(kernels, case, target_modules=["q_proj", "lm_head"])
    batch = padded(pair.model, (19, 12))
    batch["labels"][0, :10] = -100
    assert_trains_like_twin(pair, batch)
    assert logit_rows == [8, 8, 4]


@fused
@pytest.mark.parametrize("items", [7, torch.tensor(1000)], ids=["int", "tensor"])
def test_the_stock_losss_arguments(kernels, items):
    pair = adapted_case(kernels)
    batch = padded(pair.model, (9, 9))
    assert_trains_like_twin(pair, batch, num_items_in_batch=items)
    assert_trains_like_twin(pair, batch, shift_labels=batch["labels"].flip(1))
    with torch.no_grad():
        own, expected = (each(**batch, return_dict=False) for each in pair)
    assert len(own) == len(expected) and max(map(relative_error, own[:2], expected[:2])) < 0.008


@fused
@pytest.mark.parametrize("items", [None, 5])
def test_a_batch_in_which_nothing_is_scored(kernels, items):
    pair = adapted_case(kernels, target_modules=["q_proj", "lm_head"])
    batch = padded(pair.model) | {"num_items_in_batch": items}
    batch["labels"][:] = -100
    own, expected = (gradients(each, batch) for each in pair)
    torch.testing.assert_close(own, expected, equal_nan=True)


def test_a_label_outside_the_vocabulary_is_named(kernels):
    model = adapted_case(kernels).model
    batch = padded(model)
    batch["labels"][0, 3] = VOCABULARY
    with pytest.raises(IndexError, match="labels has the token 96, and the model has 96"):
        model(**batch)


@fused
@pytest.mark.parametrize("case", ["llama", "gemma2"])
def test_a_term_on_the_logits_adds_its_gradient(kernels, case):
    pair, found = adapted_case(kernels, case, modules_to_save=["lm_head"]), []
    batch = padded(pair.model, (9, 9))
    for model in pair:
        output = convert_to_fp32(model(**batch))
        logits = output.logits
        logits /= 2
        logits[:, 0] = 0
        found.append(gradients_of(model, output.loss + logits.square().mean()))
    assert_close(*found)


def saved_and_loaded(logits):
    torch.save(logits.detach(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


READS = {
    "an operator": lambda logits: logits + 0,
    "a slice": lambda logits: torch.cat([logits[:, :2], logits[:, 2:]], dim=1),
    "numpy": lambda logits: torch.from_numpy(logits.detach().cpu().numpy()),
    "a list": lambda logits: torch.tensor(logits.tolist()),
    "a file": saved_and_loaded,
    "a deep copy": lambda logits: copy.deepcopy(logits.detach()),
    "DLPack": lambda logits: torch.from_dlpack(logits.detach()),
    "a reshape in place": lambda logits: logits.detach().unsqueeze_(0)[0],
}


@fused
@pytest.mark.parametrize("name", READS)
def test_the_logits_are_those_of_the_forward_whenever_they_are_read(kernels, logit_rows, name):
    pair = adapted_case(kernels, modules_to_save=["lm_head"])
    batch = padded(pair.model, (9, 9))
    output, expected = convert_to_fp32(pair.model(**batch)), pair.twin(**batch).logits.detach().cpu()
    output.loss.backward()
    torch.optim.SGD([each for each in pair.model.parameters() if each.requires_grad], lr=100).step()
    logits = output.logits.clone()
    assert (logits.shape, logits.dtype, logit_rows) == (expected.shape, torch.float32, [16])
    assert relative_error(READS[name](logits).cpu(), expected) < 0.008
    assert logit_rows == [16, 18] and logits.data_ptr() and "tensor(" in repr(logits)


def test_another_loss_function_gets_whole_logits(kernels, caplog, launches):
    pair = adapted_case(kernels)
    for model in pair:
        model.get_base_model().loss_function = lambda logits, labels, **_: logits.float().square().mean()
    assert_trains_like_twin(pair, padded(pair.model, (9, 9)))
    [line] = slow_path_lines(caplog)
    assert "loss_function" in line and launches["exq_rotate"]
