"""Models, checkpoints and adapters with random weights, in the shapes of shapes.py."""

import copy
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel
from torch import nn
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from benchmarks.options import Options
from benchmarks.shapes import LLAMA, config_of
from benchmarks.timing import DEVICE, reset_memory
from hf_exq import ExqConfig, QuantLinear
from hf_exq.engine.runtime.state import enable_engine
from hf_exq.formats.packed import NF4, Encoding, PackedWeight, consecutive_groups
from hf_exq.formats.writers import gptq_awq
from hf_exq.loading.selection import block_linears, features
from hf_exq.nn.experts.form import Form
from hf_exq.nn.experts.module import QuantExperts
from hf_exq.nn.experts.stack import ExpertStack
from hf_exq.nn.mapped import MappedEmbedding
from hf_exq.ops.experts.layout import join
from hf_exq.ops.layout import to_kernel

TRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
GROUP = 128
FEWEST_OUTPUTS = 128  # Checkpoints leave narrower linears dense, such as a delta net's gates.
# With embeddings this large, a token outweighs what the layers add, so routers spread their choices as trained ones do.
EMBEDDING_DEVIATION = 30.0
FLOATS = {  # each float format's encoding and group size
    "nf4": (Encoding.TABLE, 64),
    "nvfp4": (Encoding.NVFP4, 16),
    "mxfp4": (Encoding.MXFP4, 32),
    "fp8": (Encoding.FP8, -1),
}
_SPECIAL = ("<pad>", "<turn>", "</turn>")
_TEMPLATE = "{% for m in messages %}<turn>{{ m.content }}</turn>{% endfor %}{{ '<turn>' * add_generation_prompt }}"


def _random_floats(inputs: int, outputs: int, kind: str) -> PackedWeight:
    encoding, group = FLOATS[kind]
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8, device=DEVICE)
    scales = torch.randint(-1, 1, (outputs, inputs // group if group > 0 else 1), device=DEVICE).float().exp2()
    if encoding == Encoding.FP8:
        codes = torch.randn(outputs, inputs, device=DEVICE).to(torch.float8_e4m3fn).view(torch.uint8)
    size = 2.0**-7 if kind.endswith("fp4") else 2.0**-5
    if encoding.traits.has_row_scales:
        return PackedWeight.of_floats(encoding, codes, scales, group, row_scales=scales.new_full((outputs,), size))
    table = scales.new_tensor(NF4) if encoding == Encoding.TABLE else None
    return PackedWeight.of_floats(encoding, codes, scales * size, group, table)


def random_weight(inputs: int, outputs: int, kind: str = "symmetric") -> PackedWeight:
    """Returns a weight of a kind in FLOATS, or "symmetric", "asymmetric", "act-order", "8 bits" or "groups of 32"."""
    if kind in FLOATS:
        return _random_floats(inputs, outputs, kind)
    bits, group = 8 if kind == "8 bits" else 4, 32 if kind == "groups of 32" else GROUP
    per_group = (outputs, inputs // group)

    def codes(*shape: int) -> torch.Tensor:
        return torch.randint(1, 1 << bits, shape, dtype=torch.uint8, device=DEVICE)

    zeros = codes(*per_group) if kind == "asymmetric" else codes(*per_group).fill_(1 << (bits - 1))
    scales = (0.5 + torch.rand(per_group, device=DEVICE)) * 0.064 / (1 << bits)
    groups = consecutive_groups(inputs, group, DEVICE)
    if kind == "act-order":  # Linears that read the same input share an order, as in real checkpoints.
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    weights = codes(outputs, inputs)
    weights[:, ::GROUP] = 0  # Real checkpoints use this code, and Humming takes a slower kernel for weights without it.
    return PackedWeight(weights, scales.half(), zeros, groups, bits, group)


def random_linear(inputs: int, outputs: int, kind: str = "symmetric") -> nn.Module:
    return QuantLinear(to_kernel(random_weight(inputs, outputs, kind)), None, torch.bfloat16)


def random_experts(experts: int, inputs: int, outputs: int, kind: str = "symmetric") -> ExpertStack:
    return ExpertStack(join([to_kernel(random_weight(inputs, experts * outputs, kind))], outputs), torch.bfloat16)


def build_dense(config: Any, device: str = DEVICE) -> Any:
    auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
    with torch.device(device):
        return auto.from_config(config, dtype=torch.bfloat16).eval()


def _stored_buffers(config: Any) -> dict[str, torch.Tensor]:
    """Returns a checkpoint's buffers as the model's constructor computes them, such as Qwen4's hash factors."""
    with init_empty_weights(include_buffers=False):
        state = build_dense(config, "cpu").state_dict()
    return {name: each for name, each in state.items() if not each.is_meta}


def build(config: Any, kind: str = "symmetric", make_linear: Callable[[int, int], nn.Module] | None = None) -> Any:
    """Returns a quantized model as `from_pretrained` would, in seconds and with no checkpoint.

    `make_linear` builds a peer's layer from its sizes. gpt-oss is as published: MXFP4 experts, and all else dense.
    """
    reset_memory()
    make_linear, model = make_linear or functools.partial(random_linear, kind=kind), build_dense(config, "meta")
    linears = {name: model.get_submodule(name) for name in block_linears(model)}
    sizes = {name: features(linear) for name, linear in linears.items() if features(linear)[1] >= FEWEST_OUTPUTS}
    if config.model_type == "gpt_oss":
        sizes, kind = {}, "mxfp4"
    mixtures = {name: form for name, module in model.named_modules() if (form := Form.of(module))}

    # Empty the weights that will be replaced, so that they are never allocated.
    for name in sizes:
        linears[name].weight = nn.Parameter(torch.empty(0, 0, device="meta"))
    for name, form in mixtures.items():
        for weight in form.weights:
            setattr(model.get_submodule(name), weight, nn.Parameter(torch.empty(0, 0, 0, device="meta")))
    for module in model.to_empty(device=DEVICE).modules():
        vars(module).pop("_is_hf_initialized", None)
    model.init_weights()
    for name, module in list(model.named_modules()):
        if name.endswith(".ngram_embedding"):  # A load leaves Qwen4's table in its file.
            model.set_submodule(name, MappedEmbedding.from_dense(module))
            model.load_state_dict(_stored_buffers(config), strict=False)

    for name, size in sizes.items():
        model.set_submodule(name, layer := make_linear(*size))
        layer.bias = linears[name].bias
    for name, form in mixtures.items():
        stacks = {role: random_experts(form.experts, *form.features(role), kind) for role in form.roles}
        model.set_submodule(name, QuantExperts(model.get_submodule(name), form, stacks, {}))
    if mixtures:
        nn.init.normal_(model.get_input_embeddings().weight, std=EMBEDDING_DEVIATION)
    model.config.quantization_config = ExqConfig(speculate=False)
    enable_engine(model.eval(), True)
    return model


def load(source: Path | str, config: ExqConfig | None = None, **settings: Any) -> Any:
    """Loads a checkpoint. Speculation is off by default, as random weights fall into loops that it would predict."""
    config = config or ExqConfig(speculate=False)
    return AutoModelForCausalLM.from_pretrained(source, quantization_config=config, **{"device_map": DEVICE} | settings)


def word_tokenizer(size: int) -> Any:
    """Returns a tokenizer with a chat template, whose ordinary tokens are words such as w8."""
    names = [*_SPECIAL, *(f"w{token}" for token in range(len(_SPECIAL), size))]
    words = Tokenizer(WordLevel({name: token for token, name in enumerate(names)}, unk_token=names[0]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    roles = dict(zip(("pad_token", "bos_token", "eos_token"), _SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=words, chat_template=_TEMPLATE, **roles)


def words(tokens: list[int]) -> str:
    return " ".join(f"w{token}" for token in tokens)


def prediction_layer(config: Any) -> dict[str, torch.Tensor]:
    """Returns a random multi-token prediction layer for a Qwen3.6, under a checkpoint's names."""
    config, hidden = copy.deepcopy(config), config.hidden_size
    vars(config).pop("quantization_config", None)
    config.update({"num_hidden_layers": 1, "layer_types": ["full_attention"], "vocab_size": 1})
    with torch.device(DEVICE):
        tensors = AutoModel.from_config(config, dtype=torch.bfloat16).state_dict()
    del tensors["embed_tokens.weight"]
    tensors |= {f"pre_fc_norm_{name}.weight": torch.zeros(hidden) for name in ("embedding", "hidden")}
    tensors["fc.weight"] = 0.01 * torch.randn(hidden, 2 * hidden)
    return {f"mtp.{name}": each.cpu() for name, each in tensors.items()}


def write_checkpoint(folder: Path, config: Any, quantized: bool = True) -> Path:
    """Writes a GPTQ or dense checkpoint, unless the folder has one."""
    if (folder / "config.json").exists():
        return folder
    skeleton, tensors, summaries = build_dense(config, "meta"), {}, {}

    def pack(modules: list[str], outputs: int, inputs: int) -> None:
        weight = random_weight(inputs, outputs)
        summaries.update(dict.fromkeys(modules, gptq_awq.summarize(weight)))
        for key, tensor in gptq_awq.write(weight, "gptq").items():
            on_host = tensor.cpu()
            tensors.update({f"{module}.{key}": on_host.clone() for module in modules})

    has_experts = any(".experts." in name for name in skeleton.state_dict())
    for name, parameter in skeleton.named_parameters():
        (module, own), shape = name.rsplit(".", 1), parameter.shape
        if quantized and module.endswith(".experts"):  # A projection's experts are copies of one.
            for part in (parts := ["gate_proj", "up_proj"] if own == "gate_up_proj" else [own]):
                pack([f"{module}.{expert}.{part}" for expert in range(shape[0])], shape[1] // len(parts), shape[2])
        elif quantized and "_proj" in module and len(shape) == 2 and shape[0] >= FEWEST_OUTPUTS:
            pack([module], *shape)
        else:
            deviation = EMBEDDING_DEVIATION if has_experts and "embed_tokens" in name else 0.02
            values = deviation * torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
            tensors[name] = (values + (parameter.ndim == 1)).cpu()
    tensors |= _stored_buffers(config)
    if config.model_type == "qwen3_5_text":
        tensors |= prediction_layer(config)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    word_tokenizer(config.vocab_size).save_pretrained(folder)
    if quantized:
        dense = [name for name, each in skeleton.named_modules() if type(each) is nn.Linear and name not in summaries]
        skeleton.config.quantization_config = gptq_awq.quantization_config(summaries, dense)
    skeleton.config.architectures = [type(skeleton).__name__]  # vLLM needs this.
    skeleton.config.save_pretrained(folder)
    return folder


def checkpoint(options: Options, shape: str = LLAMA, quantized: bool = True) -> Path:
    """Returns the folder of a shape's checkpoint, which is written on first use."""
    name = shape + "-tiny" * options.tiny + "-dense" * (not quantized)
    given = options.checkpoint if shape == LLAMA and quantized else None
    return write_checkpoint(given or options.folder / name, config_of(shape, options.tiny), quantized)


def llama(options: Options) -> Any:
    """Returns the model that most benchmarks time: that of --checkpoint, or else one built in memory."""
    return load(checkpoint(options)) if options.checkpoint else build(config_of(LLAMA, options.tiny))


def trained_model(options: Options) -> str:
    """Returns the name of a dense model with real weights. A tiny run downloads nothing, and gets random ones."""
    return options.model or (str(checkpoint(options, quantized=False)) if options.tiny else TRAINED)


def lora(rank: int, **settings: Any) -> LoraConfig:
    """Returns the settings of an adapter on all linears. Both factors are random unless `settings` says otherwise."""
    defaults = {"target_modules": "all-linear", "task_type": "CAUSAL_LM", "init_lora_weights": False, "lora_alpha": 1}
    return LoraConfig(r=rank, **defaults | settings)


def with_adapter(base: Any, config: LoraConfig, name: str = "default") -> Any:
    with torch.device(DEVICE):
        return get_peft_model(base, config, name).eval()


def write_adapter(folder: Path, config: Any, rank: int, dtype: torch.dtype) -> Path:
    """Writes a random adapter for all linears of a model without experts."""
    skeleton, tensors = build_dense(config, "meta"), {}
    names = list(block_linears(skeleton))
    for name in names:
        inputs, outputs = features(skeleton.get_submodule(name))
        for factor, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            values = 0.01 * torch.randn(shape, dtype=dtype, device=DEVICE)
            tensors[f"base_model.model.{name}.lora_{factor}.weight"] = values.cpu()
    targets = sorted({name.rpartition(".")[2] for name in names})
    lora(rank, target_modules=targets, init_lora_weights=True).save_pretrained(folder)
    save_file(tensors, folder / "adapter_model.safetensors")
    return folder
