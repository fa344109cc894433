"""Families that only inference has a description of: their adapters train on transformers' layers, and then fuse."""

import pytest

from tests.engine.model.architectures.models import LIMITS, stock_logits, vision_model
from tests.engine.model.architectures.table import TEXT_MODELS
from tests.engine.models import prompts, slow_path_lines, traced, worst_error
from tests.training.models import adapted, adapted_case, assert_close, gradients, padded


@pytest.mark.parametrize("case", [*(each for each in TEXT_MODELS if each.startswith("lfm")), "muse_glimmer"])
def test_an_adapter_trains_with_a_log_line_and_generates_on_the_engine(kernels, caplog, case):
    pair = adapted_case(kernels, case) if case in TEXT_MODELS else adapted(vision_model(kernels, case))
    batch = padded(pair.model, (19, 12), left=(0, 3))
    assert_close(gradients(pair.model, batch), gradients(pair.twin, batch))
    assert "the fused training step lacks some parts" in caplog.text
    caplog.clear()
    inputs = prompts(pair.model.eval(), [9, 4])
    output = traced(pair.model, inputs, 3, suppress_tokens=[91, 92, 93])
    assert worst_error(output, stock_logits(pair.twin.eval(), inputs, output)) <= LIMITS[pair.model.dtype]
    assert not slow_path_lines(caplog)
