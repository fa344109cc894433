"""The work of `hf-exq merge`."""

from typing import Any

from peft import PeftConfig, PeftModel, PeftType, load_peft_weights
from peft.utils import SAFETENSORS_WEIGHTS_NAME, WEIGHTS_NAME
from transformers import AutoModelForCausalLM
from transformers.utils import has_file

from hf_exq import ExqConfig
from hf_exq.cli.inputs import check_name, read_context_length, read_text, read_tokenizer
from hf_exq.cli.output import staged_folder
from hf_exq.integration.text_merging import merge_on_text
from hf_exq.integration.texts import check_texts


def _add_tokens(model: Any, adapter: str) -> None:
    """An adapter that was trained with more tokens holds the whole embedding."""
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    keys = (f"base_model.model.{name}.weight", f"base_model.model.{name}.base_layer.weight")
    tokens = max((len(tensor) for key, tensor in load_peft_weights(adapter, "cpu").items() if key in keys), default=0)
    if tokens > len(embedding.weight):
        model.resize_token_embeddings(tokens, mean_resizing=False)


def write_merged(base: str, adapter: str, out: str, calibration: str | None) -> None:
    # All that can be refused without the weights comes before they are read.
    check_name(adapter)
    if (kind := PeftConfig.from_pretrained(adapter).peft_type) != PeftType.LORA:
        raise ValueError(f"{adapter} is of the kind {PeftType(kind).value}, and only a LoRA can be merged.")
    if not (has_file(adapter, SAFETENSORS_WEIGHTS_NAME) or has_file(adapter, WEIGHTS_NAME)):
        raise ValueError(f"{adapter} has no {SAFETENSORS_WEIGHTS_NAME} or {WEIGHTS_NAME}.")
    read_context_length(base)
    has_tokenizer = any(has_file(adapter, name) for name in ("tokenizer.json", "tokenizer.model"))
    tokenizer = read_tokenizer(adapter if has_tokenizer else base)  # with the chat template it was trained on
    texts = None if calibration is None else [read_text(calibration)]
    if texts:
        check_texts(texts)

    with staged_folder(out) as folder:
        model = AutoModelForCausalLM.from_pretrained(
            base, quantization_config=ExqConfig(), device_map="auto", trust_remote_code=False
        )
        _add_tokens(model, adapter)
        adapted = PeftModel.from_pretrained(model, adapter)
        model = merge_on_text(adapted, texts, tokenizer) if texts else adapted.merge_and_unload(progressbar=True)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    print(f"Wrote {out}")
