"""A merged model stays on the engine, with one matmul for each set of siblings."""

import pytest

from hf_exq import ExqConfig
from hf_exq.engine.model.reader import Reader
from tests.adapters.cases import add
from tests.engine.model.test_adapters import check
from tests.engine.models import fused_model, prompts, slow_path_lines, use_act_order
from tests.models import dense_twin, load, quant_layers

BASES = {
    "symmetric": {},
    "asymmetric": {"symmetric": False},
    "by channel": {"group_size": -1},
    "8 bits": {"bits": 8, "symmetric": False},
    "nf4": {"codes": "nf4"},
    "act-order": {},
}


@pytest.fixture
def projections(monkeypatch):
    """Those that the engine has described."""
    read, real = [], Reader.projection
    monkeypatch.setattr(Reader, "projection", lambda *args, **kwargs: (read.append(real(*args, **kwargs)), read[-1])[1])
    return read


@pytest.mark.parametrize("base", BASES)
def test_merged_and_reloaded(kernels, fused_calls, projections, caplog, tmp_path, base):
    options = ExqConfig(calibration=None, **BASES[base])
    model = fused_model(kernels, options=options, num_hidden_layers=1, intermediate_size=128)
    if base == "act-order":
        use_act_order(model, shared=True)
    merged = add(model, target_modules=["v_proj", "up_proj"]).merge_and_unload()
    merged.save_pretrained(tmp_path)
    again = load(tmp_path, device_map=kernels.device)
    for each in (merged, again):
        check(each, dense_twin(merged))
    assert len(fused_calls) == 2 and not slow_path_lines(caplog)
    assert len(projections) == 8 and all(each.together for each in projections)


def test_merge_adapter_and_unmerge_adapter(kernels, fused_calls, projections):
    base = fused_model(kernels, num_hidden_layers=1)
    twin, model = (add(each, target_modules=["k_proj"]) for each in (dense_twin(base), base))
    for change in (model.merge_adapter, model.unmerge_adapter):
        change()
        model.generate(**prompts(model, [4]), max_new_tokens=2)
    check(model, twin)
    assert len(fused_calls) == 3 and projections and all(each.together for each in projections)


@pytest.mark.cuda_sources
@pytest.mark.parametrize("bits", [8, 16])
def test_a_merge_that_the_gpu_cannot_hold_is_refused(kernels, monkeypatch, bits):
    model = add(fused_model(kernels, num_hidden_layers=1))
    monkeypatch.setattr(type(kernels), "free_bytes", lambda _: 100_000)
    with pytest.raises(ValueError, match=rf"in {bits} bits needs [\d,]+ more bytes.*device_map=\"cpu\""):
        model.merge_and_unload(bits=bits)
    assert [layer.layout.bits for layer in quant_layers(model).values()] == [4] * 7
