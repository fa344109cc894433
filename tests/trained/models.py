"""Trained models from the Hub, and their stock twins."""

import copy

import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import LocalEntryNotFoundError
from transformers.initialization import no_init_weights

from tests.models import dense_twin

TEXT_MODEL, VISION_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
FP32_LIMIT = 1e-4  # the relative error of any step's logits


def download(name):
    """Returns a model's folder. It skips the test if the Hub cannot be reached and nothing is cached."""
    try:
        return huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.jinja", "model.safetensors"])
    except LocalEntryNotFoundError as error:
        pytest.skip(f"{name} is not cached, and the Hub cannot be reached: {error.__cause__ or error}")


def twin_of(model):
    with no_init_weights():  # Random weights would take seconds, only to be overwritten.
        twin = dense_twin(model)
    twin.generation_config = copy.deepcopy(model.generation_config)
    return twin


@torch.no_grad()
def answer_logits(twin, prompt, answer, **inputs):
    """Returns the logits from which each token of the answer is chosen, by one forward."""
    ids = torch.tensor([[*prompt, *answer[:-1]]])
    return twin(input_ids=ids, use_cache=False, logits_to_keep=len(answer), **inputs).logits.float()


def assert_greedy(twin, prompt, answer):
    assert answer_logits(twin, prompt, answer)[0].argmax(1).tolist() == list(answer)
