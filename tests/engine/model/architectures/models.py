"""Builds the table's models, with every parameter far from its initial value, and prompts for them."""

import copy
import tempfile

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from hf_exq.ops.layout import DTYPES
from tests.engine.model.architectures.table import TEXT_MODELS, VISION_MODELS
from tests.engine.models import prompts, worst_error, worst_row_error
from tests.models import SIZES, apply_swiglu_limit, dense_model, load

# The relative error allowed in logits, against the dense fp32 twin.
LIMITS = {torch.float16: 0.008, torch.bfloat16: 0.07, torch.float32: 1e-4}
STOCK_MARGIN = 1.25
IMAGE, VIDEO, AUDIO, IMAGE_START = 91, 92, 93, 94  # random prompts use only tokens below 90
IMAGE_TOKENS = 9

in_every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["fp16", "bf16", "fp32"], indirect=True)


def also_emulated(cases, *chosen):
    """Returns a test's cases. Those that are chosen also run on the emulator, as the CUDA kernels need no others."""
    return [pytest.param(case, marks=[pytest.mark.both_backends] * (case in chosen)) for case in cases]


@torch.no_grad()
def _randomize(model):
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and ("merger" in name or not weight.any()):  # so that each image changes the logits
            weight.normal_(0, 0.1)
    for name, tensor in (*model.get_decoder().named_parameters(), *model.get_decoder().named_buffers()):
        if name.endswith("A_log"):
            tensor.uniform_(-4, 1)  # the heads remember from hundreds of tokens to none
        elif name.endswith(("mixer.dt_bias", "mamba.dt_bias")):
            tensor.uniform_(-2, 1)
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 0.8)
        elif name.endswith(("conv1d.weight", "conv.conv.weight")):
            tensor.normal_(0, 0.5)
        elif tensor.ndim == 1 and tensor.is_floating_point() and "inv_freq" not in name:
            tensor += 0.3 * torch.randn_like(tensor)
    for module in model.get_decoder().modules():
        if getattr(module, "scaling", None) == 1:  # a trained model's norms keep such scores within reason
            module.q_norm.weight *= 1.5 * module.head_dim**-0.5


def _loaded(config, auto, kernels, dtype, implementation=None, **options):
    dense = dense_model(config, auto=auto)
    _randomize(dense)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        dense.save_pretrained(folder)
        model = load(
            folder, auto=auto, dtype=dtype, device_map=kernels.device, attn_implementation=implementation, **options
        )
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.clone()  # on the CPU they are mapped from the file, unaligned
        if name.endswith("norm.weight"):  # gpt-oss keeps them in fp32 beside fp16
            parameter.data = parameter.data.to(dtype)
    return apply_swiglu_limit(model)


def text_config(model_type, settings):
    return AutoConfig.for_model(model_type, **copy.deepcopy(SIZES | {"head_dim": 64} | settings))


def text_model(kernels, case, dtype=torch.float16, options=None, **more):
    model_type, settings = TEXT_MODELS[case]
    settings = settings | more
    implementation = settings.pop("attn_implementation", None)
    return _loaded(
        text_config(model_type, settings), AutoModelForCausalLM, kernels, dtype, implementation, options=options
    )


def vision_config(model_type, **more):
    (text_type, settings), tower = VISION_MODELS[model_type]
    ids = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
    ids |= {"image_token_index": IMAGE, "vision_start_token_id": IMAGE_START}
    own = {"mm_tokens_per_image": IMAGE_TOKENS, "tie_word_embeddings": False, "vision_feature_layer": -1}
    own |= {"out_hidden_size": 128, "projector_hidden_size": 32, "scale_factor": 1}
    defaults = AutoConfig.for_model(model_type).to_dict()
    own = {name: value for name, value in (ids | own).items() if name in defaults}
    own |= {"spatial_merge_size": 1} if model_type == "mistral3" else {}
    text = text_config(text_type, settings | more).to_dict()
    return AutoConfig.for_model(model_type, text_config=text, vision_config=dict(tower), **own)


def vision_model(kernels, model_type, dtype=torch.float16, **more):
    return _loaded(vision_config(model_type, **more), AutoModelForImageTextToText, kernels, dtype)


def with_images(model, lengths, starts):
    """Returns left-padded prompts with a 3 by 3 image at each of a row's `starts`, which count from its end."""
    inputs, count, kind = prompts(model, lengths), sum(map(len, starts)), model.config.model_type
    ids = inputs["input_ids"]
    for row, own in enumerate(starts):
        for start in own:
            ids[row, start - 1], ids[row, start : start + IMAGE_TOKENS] = IMAGE_START, IMAGE

    def pixels(*shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(count)).to(model.device, model.dtype)

    types = (ids == IMAGE).long()
    if kind.startswith(("qwen", "muse")):
        image = {"pixel_values": pixels(36 * count, 96), "image_grid_thw": ids.new_tensor([[1, 6, 6]] * count)}
        return inputs | image | ({"mm_token_type_ids": types} if kind.startswith("qwen") else {})
    if kind.startswith("gemma4"):
        side = 6 if kind == "gemma4" else 3  # its tower pools four patches
        places = ids.new_tensor([[[x, y] for y in range(side) for x in range(side)]] * count)
        image = {"pixel_values": pixels(count, side * side, 48), "image_position_ids": places}
        return inputs | image | {"mm_token_type_ids": types}
    if kind == "idefics3":  # Each row has as many images as the fullest, and one of zeros is padding.
        rows = torch.nn.utils.rnn.pad_sequence(pixels(count, 3, 12, 12).split(list(map(len, starts))), batch_first=True)
        return inputs | {"pixel_values": rows}
    more = {"gemma3": {"token_type_ids": types}, "mistral3": {"image_sizes": ids.new_tensor([[12, 12]] * count)}}
    return inputs | {"pixel_values": pixels(count, 3, 12, 12)} | more.get(kind, {})


def stock_error(logits_of, twin, dtype, measure=worst_row_error):
    """Returns how far stock code is from the fp32 twin, when it runs the same dense weights in that dtype."""
    rounded = copy.deepcopy(twin)
    for parameter in rounded.parameters():
        parameter.data = parameter.data.to(dtype)
    return measure(logits_of(rounded), logits_of(twin))


def assert_near(output, logits_of, twin, dtype):
    """Checks that the error is within the limit, or near stock code's, which is larger in a few models (Gemma 4)."""
    own = worst_error(output, logits_of(twin))
    assert own <= LIMITS[dtype] or own <= STOCK_MARGIN * stock_error(logits_of, twin, dtype)


def stock_logits(twin, inputs, output, **options):
    """Returns the logits of transformers' own loop, forced to generate the same tokens as `output`."""
    forced = output.sequences.tolist()
    inputs = {name: each.to(twin.dtype) if each.is_floating_point() else each for name, each in inputs.items()}
    expected = twin.generate(
        **inputs,
        max_new_tokens=len(output.logits),
        return_dict_in_generate=True,
        output_logits=True,
        prefix_allowed_tokens_fn=lambda row, ids: [forced[row][len(ids)]],
        **options,
    )
    return torch.stack(expected.logits, dim=1)
