"""SmolVLM-256M on the CPU's engine, against stock transformers with the same weights."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer

from tests.engine.models import traced, worst_error
from tests.models import load
from tests.scheduler.running import dispatcher, job, run, tokens_of
from tests.trained.models import FP32_LIMIT, VISION_MODEL, download, twin_of

pytestmark = pytest.mark.slow
TOKENS = 5
# The model's processor makes this of one unsplit image, but needs torchvision in transformers 5.17.
PROMPT = (
    f"<|im_start|>User:<fake_token_around_image><global-img>{'<image>' * 64}<fake_token_around_image>"
    "What colour is the circle?<end_of_utterance>\nAssistant:"
)


@pytest.fixture(scope="module")
def folder():
    return download(VISION_MODEL)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, auto=AutoModelForImageTextToText, dtype=torch.float32)


@pytest.fixture(scope="module")
def inputs(tokenizer):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).ellipse((100, 100, 400, 400), fill="red")
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1
    return dict(tokenizer(PROMPT, return_tensors="pt"), pixel_values=pixels[None, None])


@pytest.fixture(scope="module")
def expected(model, inputs):
    return traced(twin_of(model), inputs, TOKENS)


def test_generate_sees_the_image(model, tokenizer, inputs, expected, steps, fused_calls):
    output = traced(model, inputs, TOKENS)
    assert output.sequences.tolist() == expected.sequences.tolist()
    assert "red" in tokenizer.decode(output.sequences[0, -TOKENS:])
    assert worst_error(output, torch.stack(expected.logits, dim=1)) <= FP32_LIMIT
    assert fused_calls and steps[:2] == [[inputs["input_ids"].shape[1]], [1]]


def test_the_scheduler_shares_steps_with_it_and_reuses_its_image(model, tokenizer, inputs, expected, steps):
    images = {"pixel_values": inputs["pixel_values"]}
    first, again = (job(inputs["input_ids"][0].tolist(), TOKENS, best_count=0, images=images) for _ in range(2))
    text = job(tokenizer("Once upon a time").input_ids, 8, best_count=None)
    with dispatcher(model) as running:
        steps.clear()
        results = run(running, [text], [first]) | run(running, [again])
    assert [1, 64] in steps and results[again.id][0].reused == len(again.prompt) - 1
    best = torch.cat(expected.logits).log_softmax(1).max(1)
    for updates in (results[first.id], results[again.id]):
        assert tokens_of(updates) == best.indices.tolist()
        assert [each.score.chosen for each in updates] == pytest.approx(best.values.tolist(), abs=1e-3)
