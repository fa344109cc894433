"""Every reach into a private part of transformers or PEFT: one file each, with its reason.

Importing this package installs them. They change nothing for a model that is not ours.
"""

from hf_exq.patches import (
    adapter_checks,
    adapter_loading,
    adapter_merging,
    adapter_placement,
    adapter_reading,
    adapter_training,
    cache_offloading,
    decoder_layers,
    device_maps,
    expert_adapters,
    generation,
    lora_forward,
    routing,
    save_state,
    saved_modules,
    side_files,
    tensor_parallel,
    weight_files,
    weight_loading,
)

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
