"""patches/serving.py still sits where `transformers serve` looks, and its reason still holds."""

import inspect

import pytest

pytest.importorskip("openai", reason="needs the [serve] extra")
pytest.importorskip("fastapi", reason="needs the [serve] extra")

from transformers.cli.serve import Serve

from hf_exq.patches.serving import LOADER, SourceLoader


def test_serve_looks_up_both_classes_as_it_runs():
    assert f"        from .serving.model_manager import {LOADER}\n" in inspect.getsource(Serve)
    assert "uvicorn.Server(config)" in inspect.getsource(Serve)


def test_the_loader_loads_through_the_replaced_methods():
    called = set(SourceLoader.load_model_and_processor.__code__.co_names)
    assert "_load_model" in called and called & {"load_processor", "_load_processor"}


def test_the_patch_is_still_needed():
    assert not {"quantization_config", "adapter"} & inspect.signature(Serve).parameters.keys()
    with pytest.raises(ValueError, match="Unsupported quantization method"):
        SourceLoader.__base__(quantization="exq")
