"""Every reach into a private part of transformers or PEFT: one file each, with its reason.

Importing this package installs them. They change nothing for a model that is not ours.
"""

from hf_exq.patches import (
    decoder_layers,
    expert_adapters,
    generation,
    routing,
    save_state,
    side_files,
    weight_files,
    weight_loading,
)

for _patch in (
    routing,
    side_files,
    weight_files,
    weight_loading,
    save_state,
    expert_adapters,
    decoder_layers,
    generation,
):
    _patch.install()
