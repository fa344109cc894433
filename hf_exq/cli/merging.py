"""The work of `hf-exq merge`."""

from peft import PeftType

from hf_exq.calibration.merging import merge_on_text
from hf_exq.calibration.texts import check_texts
from hf_exq.cli.inputs import read_adapter_config, read_context_length, read_text, read_tokenizer
from hf_exq.cli.loading import load_model
from hf_exq.cli.output import staged_folder


def write_merged(base: str, adapter: str, out: str, calibration: str | None) -> None:
    # All that can be refused without the weights comes before they are read.
    if (kind := read_adapter_config(adapter).peft_type) != PeftType.LORA:
        raise ValueError(f"{adapter} is of the kind {PeftType(kind).value}, and only a LoRA can be merged.")
    read_context_length(base)
    tokenizer = read_tokenizer(base, adapter)
    texts = None if calibration is None else [read_text(calibration)]
    if texts:
        check_texts(texts)

    with staged_folder(out) as folder:
        adapted = load_model(base, adapter)
        model = merge_on_text(adapted, texts, tokenizer) if texts else adapted.merge_and_unload(progressbar=True)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
    print(f"Wrote {out}")
