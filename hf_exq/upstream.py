"""The private attributes of transformers, PEFT, accelerate and FSDP2 that hf-exq reads.

They are all named here, so that a new release which renames one needs one change. Replacing code is for patches/.
"""

from operator import attrgetter

# A module that accelerate has placed has its hook and its unhooked forward under these names.
HOOK, UNHOOKED_FORWARD = "_hf_hook", "_old_forward"
INITIALIZED = "_is_hf_initialized"  # transformers does not initialise a module or tensor that has this flag.
GATE_METHOD, POST_NORM_METHOD = "_apply_gate", "_apply_post_expert_norm"  # methods of an experts class
SWAPPED_FEATURES = "_did_swap_in_out_features"  # PEFT's wrapper of a parameter sets this flag if it transposes it.
COMMIT_OPTION = "_commit_hash"  # `from_pretrained` passes the resolved revision on under this name.
FSDP_MANAGED = "_is_fsdp_managed_module"  # FSDP2 sets this flag on every module whose parameters it shards.
CHECKPOINTED = "_checkpoint_wrapped_module"  # the module inside one of torch's checkpoint wrappers

accelerate_hook = attrgetter(HOOK)  # of a module
attention_implementation = attrgetter("_attn_implementation")  # of a config

# Each of these takes a model or its class.
can_compile_fullgraph = attrgetter("_can_compile_fullgraph")
config_constructor = attrgetter("_from_config")
fp32_module_patterns = attrgetter("_keep_in_fp32_modules")
has_loaded_adapter = attrgetter("_hf_peft_config_loaded")
optional_key_patterns = attrgetter("_keys_to_ignore_on_load_missing")
unsplit_classes = attrgetter("_no_split_modules")
unused_key_patterns = attrgetter("_keys_to_ignore_on_load_unexpected")
