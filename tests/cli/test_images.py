"""Images through `hf-exq generate` and through transformers' pipeline."""

import shutil

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, LlavaProcessor, pipeline
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

from hf_exq import ExqConfig
from hf_exq.cli import loading
from tests.engine.conftest import fused_calls  # noqa: F401
from tests.engine.model.architectures.models import IMAGE, vision_config
from tests.kernels import kernels  # noqa: F401
from tests.models import dense_model, dense_twin, load, save_tokenizer

TEMPLATE = (
    "w1 {% for part in messages[0].content %}{{ 'w91' if part.type == 'image' else part.text }} {% endfor %}"
    "{{ 'w3' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llava")
    model = dense_model(vision_config("llava"), auto=AutoModelForImageTextToText)
    model.generation_config.suppress_tokens = [0, IMAGE]
    model.save_pretrained(folder)
    save_tokenizer(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder, extra_special_tokens={"image_token": f"w{IMAGE}"})
    images = CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
    settings = {"vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    LlavaProcessor(images, tokenizer, patch_size=4, chat_template=TEMPLATE, **settings).save_pretrained(folder)
    return folder


def picture(seed):
    pixels = torch.randint(256, (12, 12, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(seed))
    return Image.fromarray(pixels.numpy())


def expected_words(folder, model, text, images):
    inputs = AutoProcessor.from_pretrained(folder)(text=text, images=images, return_tensors="pt").to(model.device)
    output = dense_twin(model).generate(**inputs, max_new_tokens=5, suppress_tokens=[0, IMAGE])
    return [f"w{token}" for token in output[0, -5:].tolist()]


@pytest.mark.parametrize("has_template", [True, False])
def test_images_come_before_the_prompt(folder, command, tmp_path, has_template):
    shutil.copytree(
        folder, own := tmp_path / "model", ignore=None if has_template else lambda *_: ["chat_template.jinja"]
    )
    picture(0).convert("RGBA").save(tmp_path / "first.png")
    turned = Image.Exif()
    turned[0x0112] = 3  # as a camera that was held upside down marks it
    picture(1).rotate(180).save(tmp_path / "second.png", exif=turned)
    images = ["--image", tmp_path / "first.png", "--image", tmp_path / "second.png"]
    out = command("generate", own, "w5 w6", *images, "--max-new-tokens", 5).out
    model = load(folder, auto=AutoModelForImageTextToText, options=ExqConfig(), device_map="auto")
    text = "w1 w91 w91 w5 w6 w3" if has_template else "w91 w91 w5 w6"
    assert out.split() == expected_words(folder, model, text, [picture(0), picture(1)])


def test_mistakes_are_refused_before_the_weights_are_read(folder, dense_folder, command, tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "load_model", None)
    picture(0).save(good := tmp_path / "good.png")
    (cut := tmp_path / "cut.png").write_bytes(good.read_bytes()[:100])
    shutil.copytree(folder, bare := tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    cases = [
        (folder, tmp_path / "missing.png", "missing.png cannot be read"),
        (folder, cut, "cut.png cannot be read"),
        (dense_folder, good, "needs a vision model"),
        (bare, good, "Copy in the processor files"),
    ]
    for model, image, message in cases:
        assert message in command("generate", model, "w5", "--image", image, status=1).err


def test_the_pipeline_runs_on_the_engine(folder, kernels, fused_calls):  # noqa: F811
    model = load(folder, auto=AutoModelForImageTextToText, dtype=torch.float16, device_map=kernels.device)
    answer = pipeline("image-text-to-text", model=model, processor=AutoProcessor.from_pretrained(folder))
    turns = [{"role": "user", "content": [{"type": "image", "image": picture(0)}, {"type": "text", "text": "w5"}]}]
    (result,) = answer(text=turns, max_new_tokens=5, return_full_text=False)
    assert result["generated_text"].split() == expected_words(folder, model, "w1 w91 w5 w3", [picture(0)])
    assert fused_calls
