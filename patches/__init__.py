"""Every reach into a private part of transformers or PEFT: one file each, with its reason.

Importing this package installs them. They change nothing for a model that is not ours.
"""

from hf_exq.patches import tensor_parallel
from hf_exq.patches.adapters import (
    adapter_checks,
    adapter_loading,
    adapter_merging,
    adapter_placement,
    adapter_reading,
    adapter_training,
    expert_adapters,
    lora_forward,
    saved_modules,
)
from hf_exq.patches.generation import cache_offloading, decoder_layers
from hf_exq.patches.generation import loops as generation
from hf_exq.patches.loading import device_maps, routing, side_files, weight_files, weight_loading
from hf_exq.patches.saving import save_state

for _patch in (
    routing,
    side_files,
    weight_files,
    weight_loading,
    device_maps,
    tensor_parallel,
    save_state,
    expert_adapters,
    adapter_loading,
    adapter_checks,
    adapter_placement,
    adapter_reading,
    adapter_training,
    adapter_merging,
    saved_modules,
    cache_offloading,
    decoder_layers,
    generation,
    lora_forward,
):
    _patch.install()
