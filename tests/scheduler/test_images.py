"""Jobs with images share the scheduler's steps, and get the logits of stock transformers in fp32."""

from types import SimpleNamespace

import pytest
import torch

from hf_exq.scheduler import images
from hf_exq.scheduler.jobs import End, Sampling
from hf_exq.scheduler.model import EngineModel
from tests.engine.model.architectures.models import IMAGE, stock_logits, vision_model, with_images
from tests.engine.model.architectures.table import QWEN4_MIXTURE, VISION_MODELS
from tests.engine.models import worst_row_error
from tests.models import dense_twin
from tests.scheduler.running import (
    LIMIT,
    assert_right,
    centred,
    dispatcher,
    job,
    reported_logits,
    run,
    tokens_of,
    words,
)

pytestmark = pytest.mark.usefixtures("small_steps")
NO_PLACEHOLDERS = Sampling(tuple((token, -torch.inf) for token in (91, 92, 93)))  # some stock models raise on them


def image_job(inputs, tokens=3, **options):
    """Takes the inputs of one row, as a processor gives them."""
    own = {name: each.cpu() for name, each in inputs.items() if name != "input_ids"}
    return job(inputs["input_ids"][0].tolist(), tokens, **{"images": own, "sampling": NO_PLACEHOLDERS} | options)


def error_with_images(twin, job, results):
    updates, inputs = results[job.id], {name: each.to(twin.device) for name, each in job.images.items()}
    output = SimpleNamespace(sequences=torch.tensor([[*job.prompt, *tokens_of(updates)]]), logits=updates)
    expected = stock_logits(
        twin, inputs | {"input_ids": output.sequences[:, : len(job.prompt)].to(twin.device)}, output
    )
    return worst_row_error(reported_logits(job, updates), centred(expected[0].cpu()))


def shortened(inputs, length):
    """Returns the start of a prompt with two images, which has only the first."""
    full = inputs["input_ids"].shape
    return {name: each[:, :length] if each.shape == full else each.chunk(2)[0] for name, each in inputs.items()}


@pytest.fixture
def towers(monkeypatch):
    """Lists the tokens of each run of the tower."""
    counts, real = [], images.Tower._run
    monkeypatch.setattr(images.Tower, "_run", lambda self, image: counts.append(len(image.slots)) or real(self, image))
    return counts


@pytest.mark.parametrize("model_type", ["qwen3_vl", *(each for each in VISION_MODELS if each != "qwen3_vl")])
def test_images_join_the_batch_and_cross_the_edges_of_steps(kernels, steps, caplog, model_type):
    model = vision_model(kernels, model_type)
    two, one = (image_job(with_images(model, *each)) for each in (([41], [[-34, -13]]), ([13], [[-11]])))
    text, twin = job(words(4), 12, sampling=NO_PLACEHOLDERS), dense_twin(model)
    with dispatcher(model, step_tokens=14) as running:
        steps.clear()
        results = run(running, [text], [two, one])
    assert not caplog.messages and any(step[0] == 1 < max(step) for step in steps)
    assert max(error_with_images(twin, each, results) for each in (one, two)) < 1.5 * LIMIT
    assert_right(twin, [text], results)


@pytest.mark.parametrize("model_type", ["qwen2_5_vl", "qwen3_5", QWEN4_MIXTURE, "gemma3"])
def test_a_prefix_is_reused_only_with_the_same_pixels_and_then_needs_no_tower(kernels, towers, monkeypatch, model_type):
    monkeypatch.setattr(images, "CACHED_BYTES", 0)
    model = vision_model(kernels, model_type)
    inputs = with_images(model, [50], [[-47, -13]])
    first, second = image_job(shortened(inputs, 33)), image_job(inputs)
    changed = image_job(inputs | {"pixel_values": inputs["pixel_values"].flip(0)})
    stranger = image_job(shortened(inputs, 33), cache_scope=b"other")
    jobs, results, runs = [first, second, changed, stranger], {}, []
    with dispatcher(model) as running:
        for each in jobs:
            towers.clear()
            results |= run(running, [each])
            runs.append(len(towers))
    reused = [results[each.id][0].reused for each in jobs]
    expected = {
        "qwen2_5_vl": [0, 33, 3, 0],
        "qwen3_5": [0, 17, 0, 0],
        QWEN4_MIXTURE: [0, 17, 0, 0],
        "gemma3": [0, 17, 3, 0],
    }
    assert reused == expected[model_type] and runs == [1, 1, 2, 1]
    assert max(error_with_images(dense_twin(model), each, results) for each in jobs) < 1.5 * LIMIT


@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_5_vl"])
def test_a_prefix_may_end_within_an_image_unless_its_tokens_see_each_other(kernels, towers, model_type):
    model = vision_model(kernels, model_type, **{"sliding_window": 64} if model_type == "gemma3" else {})
    jobs = [image_job(with_images(model, [22], [[-11]])) for _ in range(2)]
    with dispatcher(model, reuse_step=8) as running:
        results = run(running, jobs[:1]) | run(running, jobs[1:])
    assert results[jobs[1].id][0].reused == (8 if model_type == "gemma3" else 16) and towers == [9]
    assert error_with_images(dense_twin(model), jobs[1], results) < LIMIT


def test_images_that_touch_are_run_together_and_may_start_the_prompt(kernels, towers):
    model = vision_model(kernels, "llava")
    inputs = with_images(model, [22], [[-21, -11]])
    inputs["input_ids"][0, :19] = inputs["input_ids"].new_tensor([*[IMAGE] * 18, 5])
    inputs["input_ids"][0, 19] = 6
    with dispatcher(model) as running:
        results = run(running, [own := image_job(inputs)])
    assert towers == [18] and error_with_images(dense_twin(model), own, results) < LIMIT


def test_a_placeholder_may_lie_outside_the_vocabulary(kernels):
    model = vision_model(kernels, "gemma3")
    model.config.image_token_id, inputs = 96, with_images(model, [13], [[-11]])
    inputs["input_ids"][inputs["input_ids"] == IMAGE] = 96
    with dispatcher(model) as running:
        results = run(running, [own := image_job(inputs, sampling=NO_PLACEHOLDERS._replace(repetition_penalty=1.2))])
    assert error_with_images(dense_twin(model), own, results) < LIMIT


def test_a_preempted_job_gets_its_images_again(kernels):
    model = vision_model(kernels, "qwen2_5_vl")
    jobs, stats = [image_job(with_images(model, [length], [[-11]]), 24) for length in (13, 14)], []
    with dispatcher(model, kv_bytes=5 * sum(EngineModel(model).format.page_bytes)) as running:
        results = run(running, jobs, stats=stats)
    assert stats[-1].preemptions and max(error_with_images(dense_twin(model), each, results) for each in jobs) < LIMIT


def test_a_bad_image_ends_its_job_alone_and_a_prompt_that_ends_in_one_takes_generate(kernels, caplog):
    model = vision_model(kernels, "llava")
    inputs = with_images(model, [13], [[-11]])
    bad, text = image_job(inputs | {"pixel_values": inputs["pixel_values"][..., :8]}), job(words(3), 6)
    last = image_job(inputs | {name: inputs[name][:, :-2] for name in ("input_ids", "attention_mask")})
    with dispatcher(model) as running:
        results = run(running, [text], [bad, last])
    assert [each.end for each in results[bad.id]] == [End.REFUSED] and "ends within an image" in caplog.text
    assert error_with_images(dense_twin(model), last, results) < LIMIT
    assert_right(dense_twin(model), [text], results)
