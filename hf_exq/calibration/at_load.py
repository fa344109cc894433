"""Calibrates a model that was just loaded from dense weights, unless an earlier load's result was kept."""

import functools
import hashlib
from collections.abc import Callable
from typing import Any

import torch

from hf_exq.calibration import method
from hf_exq.calibration.own_text import Budget, write_text, writes_text
from hf_exq.calibration.room import Memory, Room
from hf_exq.calibration.texts import read_tokenizer, regrouped, tokenize_texts
from hf_exq.config import ExqConfig
from hf_exq.disk.cache import WeightCache
from hf_exq.loading.kept import KeptWeights
from hf_exq.loading.loader import Loader
from hf_exq.loading.offloading import execution_device
from hf_exq.loading.plan import Plan
from hf_exq.log import logger, warn_once
from hf_exq.nn.sharded import is_sharded

Measure = Callable[[int], Memory | None]  # gives the memory for so many tokens, or None without a GPU


def _weight_count(model: Any, plan: Plan) -> int:
    layers = map(model.get_submodule, plan.quantized)
    return sum(layer.weight_count for layer in layers)


def _is_on_gpu(model: Any, plan: Plan) -> bool:
    return all(execution_device(model.get_submodule(name)).type == "cuda" for name in plan.quantized)


class LoadCalibration:
    """What one load will calibrate on. `tokens` is the least that it needs room for, or 0 if it has nothing to do."""

    def __init__(self, model: Any, plan: Plan, options: ExqConfig) -> None:
        """Refuses bad texts before any weight is read, and points the plan at any kept weights."""
        self.tokens, self._options, self._kept = 0, options, None
        self._batches: list[torch.Tensor] = []
        if isinstance(texts := options.calibration, list):
            self._batches = tokenize_texts(texts, read_tokenizer(plan.checkpoint), model.config)
        if texts is None or not plan.is_from_dense or plan.is_left_empty:
            return
        if not (self._batches or writes_text(model)):
            _keep_rounding(f"{type(model).__name__} cannot generate text by itself")
            return
        self._budget = functools.partial(Budget.of, model.config.get_text_config(), _weight_count(model, plan))
        if (cache := WeightCache()).limit and getattr(model.config, "distributed_config", None):
            warn_once("under tensor parallelism each load calibrates again. `hf-exq quantize` does that only once.")
        elif cache.limit:
            text = hashlib.sha256(ascii([each.tolist() for each in self._batches] or texts).encode()).hexdigest()
            self._kept = KeptWeights(cache, model, plan, f"{method.VERSION} {text}")
            plan.kept = self._kept.find()
        if not plan.kept:
            most = self._budget(texts == "thorough", torch.cuda.is_available())  # The devices are not yet chosen.
            self.tokens = sum(each.numel() for each in self._batches) or most.tokens

    def _is_thorough(self, model: Any, plan: Plan, measure: Measure) -> bool:
        """By default it is on a GPU. Not for two stacks of blocks, nor for ranks that would repeat it at each load."""
        if self._options.calibration != "self" or model.config.is_encoder_decoder or is_sharded(model):
            return self._options.calibration == "thorough"
        if (memory := measure(self._budget(True, _is_on_gpu(model, plan)).tokens)) is None:
            return False
        if memory.to_park and not method.runs_by_block(model, plan.quantized):
            memory = memory._replace(parkable=0)
        if memory.missing:
            warn_once(
                f"calibration is quick, with about twice the error, as a thorough one needs {memory.missing:,} more "
                'bytes. ExqConfig(calibration="thorough") with device_map="auto" makes room, as does `hf-exq quantize`.'
            )
        return not memory.missing

    def _own_text(self, model: Any, plan: Plan, budget: Budget, is_thorough: bool, rows: int) -> list[torch.Tensor]:
        tokenizer = None
        try:
            tokenizer = read_tokenizer(plan.checkpoint)
        except Exception:  # A damaged tokenizer can raise anything.
            warn_once(f"{plan.checkpoint.name} has no usable tokenizer, so it writes no chats or code to calibrate on.")
        try:
            # For a short text, the engine's graphs would take longer to build than they save.
            with method.on_engine(model, is_thorough and self._options.fast_decode), method.inference(model):
                return [write_text(model, budget, tokenizer, rows)]
        except Exception as error:  # The rounded model still works, even if it cannot generate here.
            if is_sharded(model) and not isinstance(error, FloatingPointError):  # The other ranks may have gone on.
                raise
            problem = f"{type(model).__name__} failed to sample text ({type(error).__name__}: {error})"
            _keep_rounding(str(error) if isinstance(error, FloatingPointError) else problem)
            return []

    def run(self, model: Any, loader: Loader, measure: Measure) -> None:
        measure = functools.cache(measure)
        is_thorough = self._is_thorough(model, loader.plan, measure)
        budget = Budget(self.tokens, 1) if self._batches else self._budget(is_thorough, _is_on_gpu(model, loader.plan))
        memory = None if is_sharded(model) else measure(budget.tokens)  # Ranks must divide the work alike.
        room = Room.of(model.config.get_text_config(), budget, memory)
        targets = {name: functools.partial(loader.dense_weight, name) for name in loader.plan.quantized}
        with loader, torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            if not (batches := self._batches or self._own_text(model, loader.plan, budget, is_thorough, room.rows)):
                return
            batches = regrouped(batches, room.batch_tokens)
            unreached = method.calibrate(model, batches, targets, False, room)
        if unreached and (is_thorough or self._batches):  # A short text always misses some experts.
            method.report(unreached)
        if self._kept:
            self._kept.keep(model)


def _keep_rounding(reason: str) -> None:
    logger.warning("hf-exq: %s, so its weights are plainly rounded, as with calibration=None.", reason)
