"""Files for other engines: symmetric weights, and conversions that lose nothing or are refused."""

import ast
import re
import shutil
import textwrap

import pytest
import torch
from safetensors.torch import load_file

from hf_exq import ExqConfig
from hf_exq.ops.layout import from_kernel, to_kernel
from hf_exq.quantize.rounding import round_to_nearest
from tests.calibration.test_calibration import texts
from tests.loading.files import saved_settings
from tests.loading.float_packing import save_floats
from tests.models import dense_model, load, logits, quant_layers, relative_error, save_tokenizer

FORMATS = ["gptq", "awq", "compressed-tensors"]


def weights(model):
    return torch.cat([layer.dequantize(torch.float32).flatten() for layer in quant_layers(model).values()])


@pytest.mark.parametrize("bits", [4, 8])
def test_the_sign_of_a_symmetric_scale_makes_each_groups_extreme_exact(bits):
    dense = torch.randn(40, 100, generator=torch.Generator().manual_seed(bits))
    dense[3] = 0
    packed = round_to_nearest(dense, bits, 32, symmetric=True)
    error, largest = (packed.dequantize() - dense).abs()[:, :32], dense[:, :32].abs().max(1, keepdim=True)
    assert packed.is_symmetric and (packed.scales < 0).any() and (packed.scales > 0).any()
    assert (error.gather(1, largest.indices) <= largest.values * 1e-3).all()
    assert (error <= largest.values * 1.01 / 2 ** (bits - 1)).all()


@pytest.mark.parametrize("calibration", ["self", texts(1200)], ids=["self", "texts"])
def test_calibration_keeps_weights_symmetric_and_helps(dense_folder, calibration):
    rounded, calibrated = (
        load(dense_folder, options=ExqConfig(calibration=each, symmetric=True)) for each in (None, calibration)
    )
    assert all(from_kernel(layer.kernel_weight).is_symmetric for layer in quant_layers(calibrated).values())
    expected = logits(dense_model())
    assert relative_error(logits(calibrated), expected) < relative_error(logits(rounded), expected)


@pytest.mark.parametrize(("inner", "size"), [(256, 64), (160, 32), (136, None)])
def test_one_group_size_serves_all_layers_if_any_can(tmp_path, inner, size):
    dense_model(intermediate_size=inner).save_pretrained(tmp_path)
    sizes = {layer.layout.group_size for layer in quant_layers(load(tmp_path)).values()}
    assert sizes == ({size} if size else {64, 128})


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("name", "refusing"),
    [
        ("gptq_v1_sym_g128", {}),
        ("gptq_v2_asym_g64", {}),
        ("awq_gemm_g128", {}),
        ("ct_asym_g128", {}),
        ("gptq_v1_8bit_g128", {"awq": "8 bits", "compressed-tensors": "act-order"}),
        ("gptq_v1_asym_actorder_g32", {"awq": "act-order", "compressed-tensors": "act-order"}),
    ],
)
def test_a_conversion_loses_nothing_or_writes_nothing(shared, tmp_path, name, refusing, format):
    source = shared / "checkpoints" / name / "model"
    model = load(source)
    if format in refusing:
        with pytest.raises(ValueError, match=rf"cannot hold model\.layers.*{refusing[format]}"):
            model.save_pretrained(tmp_path, quantization_format=format)
        assert not list(tmp_path.iterdir())
        return
    model.save_pretrained(tmp_path, quantization_format=format)
    assert saved_settings(tmp_path)["quant_method"] == format and torch.equal(weights(load(tmp_path)), weights(model))
    if name.startswith({"gptq": "none", "awq": "awq", "compressed-tensors": "ct"}[format]):
        ours, theirs = (load_file(each / "model.safetensors") for each in (tmp_path, source))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("format", FORMATS[1:])
def test_mixed_group_sizes_are_converted(dense_folder, tmp_path, format):
    model = load(dense_folder)
    layer = model.model.layers[0].mlp.down_proj
    layer.set_kernel_weight(to_kernel(round_to_nearest(layer.dequantize(), 4, 128)))
    model.save_pretrained(tmp_path, quantization_format=format)
    assert torch.equal(weights(load(tmp_path)), weights(model))


@pytest.mark.parametrize("source", ["modelopt nvfp4", "ct mxfp4", "modelopt fp8", "ct fp8 by block"])
def test_floats_convert_to_compressed_tensors_alone(tmp_path, source):
    save_floats(tmp_path, source)
    model = load(tmp_path)
    model.save_pretrained(tmp_path / "out", quantization_format="compressed-tensors")
    torch.testing.assert_close(weights(load(tmp_path / "out")), weights(model), rtol=2e-7, atol=0)
    for format, message in (("gptq", "float codes"), ("awq", "float codes"), ("exl2", "must be one of")):
        with pytest.raises(ValueError, match=message):
            model.save_pretrained(tmp_path / "out", quantization_format=format)


@pytest.mark.parametrize(
    ("flags", "readers"),
    [
        ([], "vLLM, SGLang, GPTQModel, transformers with optimum and GPTQModel."),
        (["--asymmetric", "--format", "gptq"], "GPTQModel, transformers with optimum and GPTQModel. vLLM refuses"),
        (["--asymmetric"], "vLLM, transformers with GPTQModel."),
        (["--symmetric"], "vLLM, SGLang, GPTQModel, transformers with optimum and GPTQModel."),
        (["--symmetric", "--quantize-head"], "vLLM, SGLang, GPTQModel."),
        (["--format", "awq"], "vLLM, transformers with GPTQModel."),
        (["--format", "compressed-tensors"], "vLLM, transformers with compressed-tensors."),
    ],
)
def test_the_command_says_who_reads_its_result(dense_folder, tmp_path, command, flags, readers):
    out = command("quantize", dense_folder, tmp_path / "out", "--no-calibration", *flags).out
    assert out.splitlines()[-1].startswith(f"Read by: hf-exq, {readers}")
    assert ("vllm serve out\n" in (tmp_path / "out/README.md").read_text()) == readers.startswith("vLLM")


def test_the_card_keeps_the_sources_and_takes_any_name_as_text(dense_folder, tmp_path, command):
    shutil.copytree(dense_folder, source := tmp_path / "source")
    (source / "README.md").write_text("---\nlicense: mit\n---\n# Title\n", "utf-8-sig", newline="\r\n")
    command("quantize", source, tmp_path / "first", "--no-calibration")
    command("quantize", tmp_path / "first", out := tmp_path / 'a "b"\n# c', "--format", "awq")
    card = (out / "README.md").read_text()
    assert card.startswith("---\nlicense: mit\n---\n") and card.count("Saved by hf-exq") == 1
    assert re.findall("^#.*", card, re.MULTILINE) == ["# Title"]
    (line,) = re.findall(".*from_pretrained.*", card)
    assert ast.parse(textwrap.dedent(line)).body[0].value.args[0].value == out.name
    assert torch.equal(weights(load(out)), weights(load(tmp_path / "first")))


def test_the_command_refuses_before_it_works(dense_folder, tmp_path, command):
    assert "4 bits" in command("quantize", dense_folder, tmp_path / "out", "--format", "awq", "--bits", 8, status=1).err
    save_floats(source := tmp_path / "floats", "bnb")
    save_tokenizer(source)
    assert "float codes" in command("quantize", source, tmp_path / "out", "--format", "gptq", status=1).err
    assert not (tmp_path / "out").exists()
