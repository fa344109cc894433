"""`ExqQuantizer`, whose hooks transformers calls as it loads, saves and dequantizes a model."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from transformers.quantizers import HfQuantizer, register_quantizer

from hf_exq import patching, upstream
from hf_exq.calibration.at_load import LoadCalibration
from hf_exq.config import METHOD, ExqConfig
from hf_exq.engine.runtime.state import enable_engine
from hf_exq.engine.speculation.prediction_layer import read_tensors
from hf_exq.formats.gguf.file import GgufFile
from hf_exq.formats.gguf.prediction import read_prediction
from hf_exq.formats.module import Origin
from hf_exq.formats.provenance import MARK, PRODUCER
from hf_exq.formats.readers import mxfp4
from hf_exq.loading.dtype import dtype_for_bf16, refuse_overflow
from hf_exq.loading.files.repository import Checkpoint
from hf_exq.loading.loader import Loader
from hf_exq.loading.offloading import is_offloaded
from hf_exq.loading.plan import Plan, plan_load
from hf_exq.log import warn_once
from hf_exq.nn.sharded import is_sharded
from hf_exq.nn.stock import mark_distributed
from hf_exq.ops.launch import library
from hf_exq.parallel import ranks
from hf_exq.parallel.first_rank import waits_for_first_rank
from hf_exq.placement.budget import MemoryBudget
from hf_exq.placement.caching import start_cache
from hf_exq.saving.checkpoint import SourceFormat, StandardCheckpoint, standard_checkpoint
from hf_exq.saving.dequantizing import dequantize_model
from hf_exq.saving.experts import as_mxfp4, split_experts
from hf_exq.saving.source import record_source


class LoadKeywords(NamedTuple):
    """The keywords of `from_pretrained` that transformers does not pass to a quantizer."""

    leaves_dtype_open: bool = False
    ignore_mismatched_sizes: bool = False
    max_memory: Mapping[Any, Any] | None = None


class SaveKeywords(NamedTuple):
    """The keywords of `save_pretrained` that transformers does not pass to a quantizer."""

    state: Mapping[str, torch.Tensor] | None = None
    format: str | None = None
    restores_names: bool = True  # whether transformers undoes its renaming of the checkpoint's tensors


def _set_mark(config: Any, is_marked: bool) -> None:
    """Set or clear the mark of our saves, also in the text config, which is all that a text-only class reads."""
    for section in (config, config.get_text_config()):
        vars(section).pop(MARK, None)
        if is_marked:
            setattr(section, MARK, PRODUCER)


@register_quantizer(METHOD)
class ExqQuantizer(HfQuantizer):
    quantization_config: ExqConfig

    def __init__(self, quantization_config: ExqConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        patching.prepare(*patching.FOR_LAYERS)
        self.config: Any = None
        self.device_map: Any = None
        self.keywords = LoadKeywords()
        self.is_narrowed = False  # whether we chose fp16 for a bf16 checkpoint
        # These five live only while the model loads.
        self.checkpoint: Checkpoint | None = None
        self.skeleton: Any = None
        self.plan: Plan | None = None
        self.loader: Loader | None = None
        self.calibration: Any = None
        # A save needs these facts about the checkpoint.
        self.source_format: str | None = None
        self.gguf: GgufFile | None = None
        self.origins: Mapping[str, Origin] = {}
        self.stacked_settings: Mapping[str, Any] = {}  # the settings of a checkpoint in gpt-oss's format
        self.prediction_tensors: Mapping[str, torch.Tensor] = {}
        self.transforms: list[Any] = []
        self.transposed: set[str] = set()
        # These are the arguments of the current save, and why vLLM would refuse the last one.
        self.saving = SaveKeywords()
        self.vllm_obstacle: str | None = None

    def validate_environment(self, device_map: Any = None, **kwargs: Any) -> None:
        """Check the devices. transformers calls this with the map as given, and again once "auto" is resolved."""
        self.device_map = device_map
        places = set(device_map.values()) if isinstance(device_map, dict) else set()
        if isinstance(device_map, str) or "disk" in places:
            patching.require("loading.device_maps")
        for place in places - {"disk"}:
            library.find_cuda(torch.device(place))  # Report a missing compiler before the weights are read.

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype == torch.bfloat16 and self.keywords.leaves_dtype_open:
            dtype = dtype_for_bf16(self.config, self.device_map, self.keywords.max_memory)
            self.is_narrowed = dtype == torch.float16
        return dtype

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self.skeleton = model
        if self.checkpoint and self.checkpoint.gguf:  # transformers was not told the name.
            model.name_or_path = model.config.name_or_path = self.checkpoint.name
        _set_mark(model.config, False)
        model.hf_quantizer = self  # transformers sets this last, but placement and sharding need it sooner.

    def update_weight_conversions(self, weight_conversions: list[Any], model: Any = None) -> list[Any]:
        """Plan the load and replace the layers. At this hook the renamings are known, and devices not yet assigned."""
        if self.skeleton is None:
            return weight_conversions
        if self.checkpoint is None:
            raise ValueError("ExqConfig loads weights from files: pass a folder or a Hub id, not a state_dict.")
        options, may_differ = self.quantization_config, self.keywords.ignore_mismatched_sizes
        self.plan = plan_load(self.skeleton, self.checkpoint, options, weight_conversions, may_differ)
        self.transforms, self.transposed = self.plan.transforms, self.plan.transposed
        self.plan.is_left_empty = waits_for_first_rank(self.config, self.device_map)
        self.calibration = LoadCalibration(self.skeleton, self.plan, options)
        gguf = self.gguf = self.checkpoint.gguf
        self.prediction_tensors = (
            read_prediction(gguf) if gguf else read_tensors(self.skeleton.config, self.checkpoint.index)
        )
        self.source_format = self.checkpoint.settings.format if self.checkpoint.settings else None
        record_source(self.skeleton, self.plan, self.prediction_tensors)
        self.skeleton = self.checkpoint = None
        return self.transforms

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        if self.plan or self.skeleton is not None:  # The quantized layers would be left unfilled.
            raise patching.refusal("loading", "the weights no longer pass through them")
        loader, calibration, self.loader, self.calibration = self.loader, self.calibration, None, None
        if loader:
            with loader:
                self.origins = loader.origins()
            if (settings := loader.plan.checkpoint.settings) and settings.format == mxfp4.METHOD:
                self.stacked_settings = settings.raw
        ranks.barrier()  # Calibration runs the model, which takes collectives.
        if self.is_narrowed and not (loader and loader.plan.is_left_empty):
            refuse_overflow(model)
        if is_sharded(model):
            mark_distributed(model, "sharded")
        elif is_offloaded(model):
            mark_distributed(model, "offloaded")
        if loader and calibration.tokens:
            budget = functools.partial(MemoryBudget, model, loader.plan, max_memory=self.keywords.max_memory)
            calibration.run(model, loader, lambda tokens: budget(tokens).measure())
        if loader:
            start_cache(model, loader.plan.cache_limit)
        enable_engine(model, self.quantization_config.fast_decode)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[Any, dict[str, str]]:
        if upstream.has_loaded_adapter(model):  # transformers then saves the adapter alone.
            return self.saving.state, {}
        state = model.state_dict() if self.saving.state is None else self.saving.state
        tensors, settings, self.vllm_obstacle = self._checkpoint_of(model, state)
        if self.vllm_obstacle and not self.saving.format:
            warn_once(f"vLLM will refuse the saved model, because {self.vllm_obstacle}.")
        self.quantization_config._saved_as = settings
        _set_mark(model.config, settings is not None)
        if settings is None:
            vars(model.config).pop("quantization_config", None)
        else:
            model.config.quantization_config = self.quantization_config
        # Many GPTQ repositories say -1 for "no pad token", which transformers 5.17 loads but refuses to save.
        if model.can_generate() and model.generation_config.pad_token_id == -1:
            model.generation_config.pad_token_id = None
        return tensors, {}

    def _checkpoint_of(self, model: Any, state: Mapping[str, torch.Tensor]) -> StandardCheckpoint:
        if self.stacked_settings and not self.saving.format and (tensors := as_mxfp4(model, state)):
            return StandardCheckpoint(tensors, dict(self.stacked_settings))
        transforms = self.transforms if self.saving.restores_names else []
        loaded = SourceFormat(self.source_format, transforms, self.transposed, self.origins)
        return standard_checkpoint(*split_experts(model, state), loaded, self.saving.format)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        dequantize_model(model, dtype or model.dtype, self.transposed)
        _set_mark(model.config, False)
        enable_engine(model, False)
        return model

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        """Make the model dense, with all parameters in `dtype`, or by default in the model's current dtype."""
        dense = super().dequantize(model, dtype or model.dtype)
        if dtype is not None and dtype != dense.dtype:
            for parameter in dense.parameters():
                parameter.data = parameter.data.to(dtype)
        return dense

    def is_serializable(self) -> bool:
        patching.require("saving")  # transformers calls this before it writes anything.
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def loading_quantizer(model: Any) -> Any:
    """Return our quantizer while the model is planned but its weights are not yet loaded, and otherwise None."""
    quantizer = getattr(model, "hf_quantizer", None)
    return quantizer if isinstance(quantizer, ExqQuantizer) and quantizer.plan else None
