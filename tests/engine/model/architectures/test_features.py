"""Switches off each feature in a family's description, and checks that the table's model then gives wrong logits.

So this folder's tests would fail if the engine ignored the feature. A feature is any field of the `Family` or of its
blocks' parts, and is switched off by its default. A new field with no default fails until a table below has it.
"""

from typing import NamedTuple

import pytest
from transformers import DynamicCache, DynamicLayer

from hf_exq.engine.calls.forward import CACHE
from hf_exq.engine.model.architectures import FAMILIES
from hf_exq.engine.runtime.state import release_memory
from hf_exq.ops.rowwise import SILU
from tests.engine.model.architectures.models import LIMITS, stock_logits, text_model, vision_model, with_images
from tests.engine.model.architectures.table import TEXT_MODELS, VISION_MODELS
from tests.engine.models import prompts, traced, worst_error
from tests.models import dense_twin

pytestmark = pytest.mark.usefixtures("fused_throughout")

# Given a part, the value that switches a field off, where the field has no default or the default cannot run.
NEUTRAL = {
    "GatedMlp.activation": lambda mlp: SILU,
    "Gating.activation": lambda gating: SILU,
    "LayerInput.activation": lambda layer_input: SILU,
    "Heads.score_scale": lambda heads: heads.size**-0.5,
    "Heads.window": lambda heads: heads.window and 1000,  # Gemma 4's layers share keys by their window
    "Variant.pairs": lambda variant: variant.pairs and 2,  # the rotary table has no frequencies for a whole head
    "Rule.kept_groups": lambda rule: rule.groups,
    "PlainMlp.activation": lambda mlp: mlp.activation._replace(linear=1.0),
    "LatentHeads.score_scale": lambda heads: heads.query_size**-0.5,
    "Indexer.budget": lambda indexer: 64 * indexer.group,
    "Indexer.query_norm": lambda indexer: None,
    "Indexer.key_norm": lambda indexer: None,
}
# These fields cannot be switched off. The parts that they hold are still searched.
FIXED = {
    # Weights and sizes.
    "Projection.parts", "Projection.first_linear", "Projection.together", "Stacks.stacks", "Norm.weight",
    "Scorer.weight", "DeltaRule.taps", "DeltaRule.decay_log", "DeltaRule.decay_bias", "Rule.k", "Rule.groups",
    "Heads.query_heads", "Heads.kv_heads", "Heads.size", "DeltaHeads.key_heads", "DeltaHeads.value_heads",
    "ShortConvolution.taps", "Activation.linear", "Activation.cubic", "MambaHeads.heads", "MambaHeads.size",
    "MambaHeads.groups", "MambaRule.taps", "MambaRule.decay_log", "MambaRule.time_bias", "MambaRule.skip",
    "LatentHeads.query_heads", "LatentHeads.latent", "LatentHeads.plain", "LatentHeads.rotary", "LatentHeads.value",
    "Indexer.heads", "Indexer.size", "Indexer.group", "StreamMix.streams", "Hashes.multipliers", "Hashes.moduli",
    "Hashes.firsts", "NgramLayer.table", "NgramGate.filters", "NgramGate.dilation",
    # The weights' shapes depend on these.
    "Variant.gated", "Attention.gate_order", "Variant.shares_kv", "Attention.is_shared", "Stacks.gating",
    # Its fields are switched off one at a time.
    "Heads.variant",
    # These say how to read the model.
    "Family.name", "Family.describe", "Family.classes", "Family.arguments", "Family.members", "Family.has_backward",
    # These are too small to show in logits. The kernels' tests use large ones.
    "Norm.eps", "Heads.norm_eps", "Indexer.norm_eps",
    # These need special prompts, which test_vision.py and test_text.py have.
    "Family.placeholders", "Family.padding_token", "Family.restart_length",
    # These need special calls, which test_mamba.py, test_latents.py and test_streams.py make.
    "MambaRule.least_time", "MambaRule.most_time", "LatentHeads.writes_adjacent", "Hashes.end_token",
}  # fmt: skip
# These change nothing for a prompt without images.
IMAGE_FEATURES = {"Family.images", "Heads.axes", "Variant.sees_images"}


def is_part(value):
    return isinstance(value, tuple) and hasattr(value, "_fields")


def fields_of(part):
    """Yields each field's name, its name as a feature, such as "Heads.window", and its value."""
    for name, value in part._asdict().items():
        yield name, f"{type(part).__name__}.{name}", value


def neutral_value(part, name, feature):
    """Returns the field's own value if it cannot be switched off."""
    value = getattr(part, name)
    if feature in NEUTRAL:
        return NEUTRAL[feature](part)
    if feature not in FIXED and name in part._field_defaults:
        return part._field_defaults[name]
    if feature in FIXED or is_part(value) or value is None:
        return value
    raise LookupError(f"{feature} has no default. Give it a value in NEUTRAL, or a reason in FIXED.")


def features_in(part):
    """Returns the features that are on in this part, and in the parts that it holds."""
    found = set()
    for name, feature, value in fields_of(part):
        if value is not (neutral := neutral_value(part, name, feature)) and value != neutral:
            found.add(feature)
        if is_part(value) and feature not in IMAGE_FEATURES:
            found |= features_in(value)
    return found


def without(part, unwanted):
    """Returns a copy of the part with that feature off at every depth."""
    changes = {}
    for name, feature, value in fields_of(part):
        if feature == unwanted:
            changes[name] = neutral_value(part, name, feature)
        elif is_part(value):
            changes[name] = without(value, unwanted)
    return part._replace(**changes)


def assert_features_matter(monkeypatch, model, inputs, is_tested):
    config = model.config.get_text_config()
    name = config.model_type.removesuffix("_text")
    family = FAMILIES[name]
    features = features_in(family)
    if name.startswith("gemma4") and not getattr(config, "hidden_size_per_layer_input", 0):
        features.remove("Family.first_input")  # it only adds the per-layer embeddings, which this model lacks
    if name.startswith("qwen4_"):
        features.remove("Family.first_input")  # it gives the n-gram layer its tokens, so nothing runs without it

    def generate_without(feature):
        def describe(layer, read):
            block = family.describe(layer, read)
            features.update(features_in(block))
            return without(block, feature)

        monkeypatch.setitem(FAMILIES, name, without(family, feature)._replace(describe=describe))
        release_memory(model)
        # The default cache has the config's windows, which the engine refuses unless they are its own.
        cache = {CACHE: DynamicCache(config=config)} if feature == "Heads.window" else {}
        for own in cache.values():
            own.layers[:] = [DynamicLayer() if isinstance(each, DynamicLayer) else each for each in own.layers]
        tokens = 1 if config is model.config else 2  # A vision model's own forward gives the first.
        return traced(model, inputs, tokens, suppress_tokens=[91, 92, 93], **cache)

    output = generate_without(None)
    expected = stock_logits(dense_twin(model), inputs, output)
    assert worst_error(output, expected) <= LIMITS[model.dtype]
    if name.startswith("qwen4"):
        features.remove("Norm.offset")  # the streams' kernels always add 1
    errors = {each: worst_error(generate_without(each), expected) for each in sorted(filter(is_tested, features))}
    assert {feature: error for feature, error in errors.items() if error < 2 * LIMITS[model.dtype]} == {}


@pytest.mark.parametrize("case", TEXT_MODELS)
def test_switching_any_feature_off_is_noticed(kernels, monkeypatch, case):
    is_sparse = "indexer_budget" in TEXT_MODELS[case][1]  # An indexer shows only past its budget.
    model = text_model(kernels, case, **({"indexer_budget": 12} if is_sparse else {}))
    for name, weight in model.named_parameters():
        if "indexer" in name and "norm" in name:
            weight.data *= 4  # so that they decide the choices
    assert_features_matter(
        monkeypatch,
        model,
        prompts(model, [32] * 3 if is_sparse else [10]),
        lambda feature: feature not in IMAGE_FEATURES,
    )


@pytest.mark.parametrize("case", VISION_MODELS)
def test_switching_any_feature_of_a_vision_model_off_is_noticed(kernels, monkeypatch, case):
    """The blocks' other features are those of the text models. Glimmer has none of those, so all of its count."""
    model, tested = vision_model(kernels, case), {*IMAGE_FEATURES, "Family.first_input"}
    assert_features_matter(
        monkeypatch, model, with_images(model, [12], [[-10]]), lambda each: each in tested or "muse" in case
    )


def test_a_new_field_is_found_or_refused():
    class Gate(NamedTuple):
        scale: float = 1.0

    class Mixer(NamedTuple):
        gate: Gate

    class Shift(NamedTuple):
        tokens: int

    assert features_in(Mixer(Gate())) == set() and features_in(Mixer(Gate(2.0))) == {"Gate.scale"}
    assert without(Mixer(Gate(2.0)), "Gate.scale") == Mixer(Gate())
    with pytest.raises(LookupError, match="Shift.tokens has no default"):
        features_in(Shift(1))
