"""Let `PeftModel.save_pretrained` replace a folder's adapter safely.

PEFT writes the weights in place and the config after them, so a failure leaves new factors under the old alpha. It also
leaves an old .safetensors file, which would be loaded instead of a new .bin.
"""

import functools
import shutil
from pathlib import Path
from typing import Any

from peft import PeftModel
from peft.utils import CONFIG_NAME

from hf_exq.disk.scratch import scratch_folder
from hf_exq.nn.fully_sharded import without_wrappers
from hf_exq.nn.linear import has_quantized_layers
from hf_exq.patching import Patcher
from hf_exq.saving.staging import replacing_model

_CARD = "README.md"


def _move_in(written: Path, folder: Path) -> None:
    """Moves PEFT's output into `folder`. Each adapter but "default" has a subfolder, and is replaced on its own."""
    for config in sorted(written.rglob(CONFIG_NAME)):
        with replacing_model(folder / config.parent.relative_to(written)) as staging:
            for file in filter(Path.is_file, list(config.parent.iterdir())):
                file.replace(staging / file.name)
    for file in filter(Path.is_file, list(written.iterdir())):
        file.replace(folder / file.name)


def install(patch: Patcher) -> None:
    stock = PeftModel.save_pretrained

    @functools.wraps(stock)
    def save_pretrained(self: Any, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        writes = kwargs.get("is_main_process", True) and not kwargs.get("quantization_format")  # GGUF stages its own.
        if not (writes and has_quantized_layers(self)) or Path(save_directory).is_file():
            return stock(self, save_directory, *args, **kwargs)
        (folder := Path(save_directory).absolute()).mkdir(parents=True, exist_ok=True)
        with scratch_folder(folder) as written:
            if (folder / _CARD).is_file():  # PEFT adds to an existing model card.
                shutil.copyfile(folder / _CARD, written / _CARD)
            # With a state dict, peft 0.21 finds no factor inside FSDP's checkpoint wrappers, and saves an empty file.
            model = self if kwargs.get("state_dict") is None else without_wrappers(self)
            result = stock(model, str(written), *args, **kwargs)
            _move_in(written, folder)
        return result

    patch(PeftModel, "save_pretrained", save_pretrained)
