"""SmolVLM-256M on the CPU's engine, against stock transformers with the same weights."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.engine.models import traced, worst_error
from tests.models import load
from tests.scheduler.running import dispatcher, job, run, tokens_of
from tests.trained.models import FP32_LIMIT, VISION_MODEL, download, twin_of

pytestmark = pytest.mark.slow
TOKENS = 5


@pytest.fixture(scope="module")
def folder():
    return download(VISION_MODEL)


@pytest.fixture(scope="module")
def processor(folder):
    return AutoProcessor.from_pretrained(folder, do_image_splitting=False)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, auto=AutoModelForImageTextToText, dtype=torch.float32)


@pytest.fixture(scope="module")
def inputs(processor):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((100, 100, 400, 400), fill="red")
    content = [{"type": "image", "image": image}, {"type": "text", "text": "What colour is the circle?"}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    return processor.apply_chat_template([{"role": "user", "content": content}], **options)


@pytest.fixture(scope="module")
def expected(model, inputs):
    return traced(twin_of(model), inputs, TOKENS)


def test_generate_sees_the_image(model, processor, inputs, expected, steps, fused_calls):
    output = traced(model, inputs, TOKENS)
    assert output.sequences.tolist() == expected.sequences.tolist()
    assert "red" in processor.decode(output.sequences[0, -TOKENS:])
    assert worst_error(output, torch.stack(expected.logits, dim=1)) <= FP32_LIMIT
    assert fused_calls and steps[:2] == [[inputs["input_ids"].shape[1]], [1]]


def test_the_scheduler_shares_steps_with_it_and_reuses_its_image(model, processor, inputs, expected, steps):
    images = {name: each for name, each in inputs.items() if name.startswith("pixel")}
    first, again = (job(inputs["input_ids"][0].tolist(), TOKENS, best_count=0, images=images) for _ in range(2))
    text = job(processor.tokenizer("Once upon a time").input_ids, 8, best_count=None)
    with dispatcher(model) as running:
        steps.clear()
        results = run(running, [text], [first]) | run(running, [again])
    assert [1, 64] in steps and results[again.id][0].reused == len(again.prompt) - 1
    best = torch.cat(expected.logits).log_softmax(1).max(1)
    for updates in (results[first.id], results[again.id]):
        assert tokens_of(updates) == best.indices.tolist()
        assert [each.score.chosen for each in updates] == pytest.approx(best.values.tolist(), abs=1e-3)
