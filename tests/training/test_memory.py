"""What a step keeps, and what it does as memory runs out. The card is simulated, by counting the CPU's tensors."""

import gc

import pytest
import torch

from hf_exq.training import loss, memory, offload
from tests.memory import PeakMemory
from tests.training.models import adapted_case, assert_close, errors, gradients, padded

pytestmark = [
    pytest.mark.usefixtures("fused_throughout"),
    pytest.mark.parametrize("kernels", ["emulated"], indirect=True),
]
LAYERS, TOKENS = 8, 96


class Card(PeakMemory):
    """Counts what a step allocates on the device, and refuses to go over `size`."""

    def __init__(self, model, size):
        weights = {each.untyped_storage()._cdata for each in (*model.parameters(), *model.buffers())}

        def is_counted(tensor):
            storage = tensor.untyped_storage()
            is_hosts = storage.nbytes() == offload.PIECE_BYTES
            is_emulators = tensor.dtype in (torch.float32, torch.bool, torch.int64)  # Its attention holds all scores.
            return not (is_hosts or is_emulators or storage._cdata in weights)

        super().__init__(is_counted)
        self.size, self.refusals = size, 0

    def _count(self, storage):
        if storage._cdata not in self.live and self.held + storage.nbytes() > self.size:
            self.refusals += 1
            raise torch.OutOfMemoryError("out of memory")
        super()._count(storage)


@pytest.fixture
def trainee(kernels, monkeypatch):
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)  # The counting is no tracer.
    monkeypatch.setattr(offload, "PIECE_BYTES", 5003)
    monkeypatch.setattr(memory, "FEWEST_CHUNK_TOKENS", 17)
    monkeypatch.setattr(memory, "DENSE_SLICE_BYTES", 1 << 17)
    monkeypatch.setattr(loss, "CHUNK_BYTES", 1 << 12)
    sizes = {"num_hidden_layers": LAYERS, "head_dim": 16, "intermediate_size": 256}
    model = adapted_case(kernels, sizes=sizes).model
    batch = padded(model, (TOKENS,), left=(0,))
    with Card(model, torch.inf) as card:
        expected = gradients(model, batch)
    model.zero_grad()
    return model, batch, expected, card.peak


def plans_of(monkeypatch):
    plans, real = [], memory.Memory.plan
    monkeypatch.setattr(memory.Memory, "plan", lambda *arguments: plans.append(real(*arguments)) or plans[-1])
    return plans


def test_with_checkpointing_it_keeps_what_fits(kernels, monkeypatch, trainee):
    model, batch, expected, peak = trainee
    model.gradient_checkpointing_enable()
    model(**batch)  # This call finds that the model has changed, and so plans twice.
    plans = plans_of(monkeypatch)
    for share in (4, 1, 0.3):
        monkeypatch.setattr(kernels, "free_bytes", lambda share=share: int(share * peak))
        with Card(model, share * peak) as card:
            assert_close(gradients(model, batch), expected, 0.004)
        assert not card.refusals
    roomy, middling, tight = plans
    assert roomy == (LAYERS, 0, TOKENS) and 0 < middling.kept < LAYERS and not middling.offloaded
    assert not tight.kept and tight.offloaded and tight.chunk < TOKENS


def test_beside_cached_experts_it_keeps_nothing_and_avoids_chunks(monkeypatch, trainee):
    model, batch, expected, peak = trainee
    model.gradient_checkpointing_enable()
    monkeypatch.setattr(memory.lending, "room", lambda *_: int(0.55 * peak))
    plans = plans_of(monkeypatch)
    with Card(model, 0.55 * peak) as card:
        assert_close(gradients(model, batch), expected, 0.004)
    assert not card.refusals and not plans[-1].kept and plans[-1].chunk == TOKENS


def test_recomputing_gives_the_same_bits(kernels, monkeypatch, trainee):
    model, batch, expected, _ = trainee
    monkeypatch.setattr(memory.Memory, "plan", lambda *_: memory.Plan(kept=2, offloaded=3, chunk=TOKENS))
    assert max(errors(gradients(model, batch), expected).values()) == 0


@pytest.mark.parametrize(("share", "measures"), [(0.97, 1), (0.3, 1), (0.215, 2), (0.15, 3)])
def test_a_shortage_makes_it_give_up_more(caplog, kernels, monkeypatch, trainee, share, measures):
    model, batch, expected, peak = trainee
    with Card(model, share * peak) as card:
        assert_close(gradients(model, batch), expected, 0.004)
    assert len([line for line in caplog.messages if "short of memory" in line]) == measures
    monkeypatch.setattr(kernels, "free_bytes", lambda: int(share * peak))
    with Card(model, share * peak) as card:
        assert_close(gradients(model, batch), expected, 0.004)
    assert not card.refusals  # The next step plans for it.


def test_too_little_memory_is_an_error_and_loses_nothing(trainee):
    model, batch, expected, peak = trainee
    with pytest.raises(torch.OutOfMemoryError), Card(model, 0.05 * peak):
        gradients(model, batch)
    assert_close(gradients(model, batch), expected, 0.004)


def test_nothing_waits_for_the_garbage_collector(trainee):
    model, batch, _, peak = trainee
    gc.disable()
    try:
        with Card(model, torch.inf) as card:
            model(**batch)
            assert card.held == 0
            output = model(**batch)
            output.loss.backward()
            assert card.held < 0.03 * peak  # the last hidden states, for the logits
            del output
            assert card.held == 0
    finally:
        gc.enable()
