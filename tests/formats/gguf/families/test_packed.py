"""The families whose tensors are more than rows of layers are loaded from packed files, and saved again."""

import pickle

import gguf
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from hf_exq import ExqConfig
from hf_exq.engine.speculation.prediction_layer import prediction_tensors
from hf_exq.formats import table
from hf_exq.formats.gguf.families import Kind, tensor_table
from hf_exq.formats.gguf.file import GgufFile
from hf_exq.formats.gguf.tokenizer import read_tokenizer
from hf_exq.nn.mapped import mapped_embeddings
from tests.formats.gguf.families.models import (
    FULL,
    config_of,
    contents_of,
    fuse,
    logits_of,
    model_from,
    random_model,
    save,
)
from tests.loading.gguf_files import write_gguf
from tests.models import relative_error

FUSED = (
    ("attn_qkv_gate", "attn_qkv", "attn_gate"),
    ("ssm_beta_alpha", "ssm_beta", "ssm_alpha"),
    ("hc_ffn_down_inject", "hc_ffn_down", "hc_ffn_inject"),
)


def load(path, dtype=torch.float32, **options):
    return AutoModelForCausalLM.from_pretrained(path, dtype=dtype, **options)


def stored(file):
    return {name: (each.type, file.read(name).numpy().tobytes()) for name, each in file.tensors.items()}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    write_gguf(path := tmp_path_factory.mktemp("tokenizer") / "model.gguf")
    return read_tokenizer(GgufFile.open(path))


@pytest.mark.parametrize("case", ["deepseek_v3", "nemotron_h mixture", "muse_glimmer", "qwen4_exp"])
def test_a_packed_file_gives_its_logits_and_its_bytes_again(case, tmp_path, monkeypatch):
    monkeypatch.setattr(table, "PIECE_BYTES", 1000)
    config = config_of(case, intermediate_size=64)
    architecture, metadata, tensors = contents_of(config, random_model(config).state_dict())
    matrices = [each for each in tensor_table(config) if each.kind not in (Kind.MATRIX, Kind.VECTOR)]
    types = {name: Type.Q5_0 for entry in matrices for name in entry.parts}
    types |= {name: Type.F32 for name in types if "ssm_alpha" in name or "ssm_beta" in name}
    expected = save(tmp_path / "separate.gguf", architecture, metadata, tensors, types)
    for names in FUSED if case == "qwen4_exp" else ():  # The converter fuses these, and a save separates them.
        fuse(tensors, *names)
        types |= {name.replace(names[1], names[0]): type for name, type in types.items() if f".{names[1]}." in name}
    path = save(tmp_path / "model.gguf", architecture, metadata, tensors, types).path

    model = load(path)
    assert relative_error(logits_of(model), logits_of(model_from(expected))) < 1e-5
    assert [each.table.format for each in mapped_embeddings(model).values()] == [Type.Q5_0] * (case == "qwen4_exp")
    load(path, torch.bfloat16).save_pretrained(tmp_path / "out")
    again = GgufFile.open(tmp_path / "out" / "model.gguf")
    assert stored(again) == stored(expected)
    assert expected.metadata.items() <= again.metadata.items()
    if case == "muse_glimmer":
        with pytest.raises(ValueError, match="no vision tower"):
            model.get_image_features(torch.ones(4, 1176), torch.tensor([[1, 2, 2]]))


def export(folder, tokenizer):
    model = load(folder, quantization_config=ExqConfig(calibration=None, group_size=32))
    model.save_pretrained(folder / "out", quantization_format="gguf", tokenizer=tokenizer)
    file = GgufFile.open(folder / "out" / "model.gguf")
    assert relative_error(logits_of(model_from(file)), logits_of(model)) < 1e-5
    return file


def test_a_packed_kv_b_proj_is_written_without_loss(tmp_path, tokenizer):
    random_model(config_of("glm4_moe_lite", vocab_size=288, intermediate_size=64)).save_pretrained(tmp_path)
    file = export(tmp_path, tokenizer)
    assert [file.tensors[f"blk.0.attn_{each}_b.weight"].type for each in "kv"] == [Type.F32, Type.Q4_0]


def test_qwen4s_table_and_prediction_layer_go_into_a_file_and_come_back(tmp_path, tokenizer):
    random_model(config_of("qwen4_exp", vocab_size=288)).save_pretrained(tmp_path)
    body = random_model(config_of("qwen4_exp", num_hidden_layers=1, layer_types=[FULL], ple_layer_ids=[])).model
    layer = {name: each for name, each in body.state_dict().items() if "embed_tokens" not in name}
    layer |= {"pre_fc_norm_embedding.weight": torch.randn(64), "pre_fc_norm_hidden.weight": torch.randn(256)}
    layer |= {f"fc_{each}.weight": torch.randn(64, 64) for each in ("embedding", "hidden")}
    layer = {f"mtp.{name}": each.bfloat16() for name, each in layer.items()}
    save_file(load_file(weights := tmp_path / "model.safetensors") | layer, weights)

    file = export(tmp_path, tokenizer)
    assert (file.metadata["qwen4exp.block_count"], file.metadata["qwen4exp.nextn_predict_layers"]) == (3, 1)
    joined = gguf.dequantize(file.read(name := "blk.2.nextn.eh_proj.weight").numpy(), file.tensors[name].type)
    assert torch.from_numpy(joined)[:, :64].equal(layer["mtp.fc_embedding.weight"].float())
    model = load(file.path)
    model.save_pretrained(tmp_path / "again")
    assert stored(GgufFile.open(tmp_path / "again" / "model.gguf")) == stored(file)
    file.path.unlink()
    found = pickle.loads(pickle.dumps(prediction_tensors(model)))
    torch.testing.assert_close(found, layer, check_dtype=False, rtol=0, atol=1e-6)
