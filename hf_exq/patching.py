"""Installs patches in groups: each group once, when it is first needed, and whole or not at all."""

import contextlib
import importlib
import importlib.metadata
import inspect
import pkgutil
import threading
from collections.abc import Collection
from types import ModuleType
from typing import Any, NamedTuple

from hf_exq.log import warn_once


class Group(NamedTuple):
    feature: str  # what the group provides, as messages name it
    without: str | None = None  # for an optional group, what happens to the feature without it
    builds_on: tuple[str, ...] = ()
    guard: str | None = None  # a group to install on failure, if upstream would carry on without asking us


# A group is a file under patches/, or a folder without those of its files that are groups themselves.
GROUPS = {
    "loading": Group("loading a model"),
    "loading.device_maps": Group("an automatic device map or offloading to disk"),
    "loading.pipelines": Group("pipeline()", without="takes a quantization_config only in model_kwargs"),
    "loading.hub_outage": Group("a cached model or adapter", without="may wait or fail while the Hub is down"),
    "loading.gguf": Group("a GGUF file", without="is refused", builds_on=("loading",)),
    "loading.gguf_tokenizer": Group("a GGUF file's tokenizer", without="may give other tokens than llama.cpp's"),
    "tensor_parallel": Group("tensor parallelism"),
    "fsdp": Group("FSDP", without="may fail on packed weights"),
    "saving": Group("saving a quantized model"),
    "generation": Group("generation", without="is slower"),
    "training": Group("the loss", without="holds all logits", builds_on=("generation",)),
    "adapters": Group(
        "an adapter on a quantized model", builds_on=("adapters.loading.entry_points",), guard="peft_guard"
    ),
    "adapters.loading.entry_points": Group("loading an adapter"),
    "adapters.loading.folders": Group("an error in an adapter's folder", without="may not name its file"),
    "adapters.loading.filling": Group("loading an adapter", builds_on=("adapters",)),
    "adapters.loading.reading": Group(
        "transformers' load_adapter, though not PeftModel", builds_on=("adapters.loading.filling",)
    ),
    "adapters.gguf": Group("a GGUF adapter", without="is neither read nor written"),
    "adapters.parameters": Group("target_parameters on a quantized layer"),
    "adapters.placement": Group("an adapter on an offloaded or sharded model"),
    "adapters.saving.merging": Group("changing a quantized weight, as merging a LoRA does"),
    "adapters.running.training": Group("training an adapter", without="takes more time and memory"),
    "adapters.saving.overwriting": Group(
        "PeftModel's save over an adapter", without="is not safe against a failure midway"
    ),
    "adapters.saving.keeping": Group("loading an adapter that holds more than this model's factors"),
    "adapters.running.parameter_count": Group("print_trainable_parameters", without="counts packed words"),
    "adapters.running.lora_forward": Group("inference with a LoRA", without="is slower"),
    "resizing": Group("resize_token_embeddings", without="fails on a packed embedding"),
    "peft_guard": Group("refusing adapters"),
}
# Python looks `from_pretrained` up before it evaluates the arguments, so these cannot wait for `ExqConfig()`.
BEFORE_LOADING = (
    "loading", "adapters.loading.entry_points", "adapters.loading.folders", "tensor_parallel", "loading.pipelines",
    "loading.hub_outage", "loading.gguf", "loading.gguf_tokenizer", "adapters.gguf",
)  # fmt: skip
# Upstream gives no sign before it saves, runs or adapts a model, so these are installed with the quantized layers.
FOR_LAYERS = (
    "saving", "generation", "adapters", "adapters.saving.merging", "adapters.running.training",
    "adapters.running.lora_forward", "adapters.saving.overwriting", "adapters.running.parameter_count", "fsdp",
    "training", "resizing",
)  # fmt: skip


class PatchFailure(NamedTuple):
    group: str
    cause: Exception

    def __str__(self) -> str:
        return _explain(self.group, f"{type(self.cause).__name__}: {self.cause}")


_lock = threading.RLock()
_outcomes: dict[str, PatchFailure | None] = {}  # None once a group is installed


class PatchError(RuntimeError):
    """A feature needs patches that do not fit the installed transformers or PEFT."""


class Patcher:
    """The argument of a patch file's `install`. Whatever is set through it is restored if the group fails."""

    def __init__(self, undo: contextlib.ExitStack) -> None:
        self._undo = undo

    def __call__(self, owner: Any, name: str, new: Any, reads: Collection[str] = ()) -> None:
        """Set `owner.name`. `reads` are the arguments that a wrapper looks up by name, beyond its own parameters."""
        _check_parameters(getattr(new, "__func__", new), reads)
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, vars(owner)[name])
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, new)

    def needs(self, owner: Any, *names: str) -> None:
        """Fail now if `owner` lacks private attributes that a wrapper would use only when it runs."""
        for name in names:
            getattr(owner, name)


def _check_parameters(wrapper: Any, reads: Collection[str]) -> None:
    """Refuse a wrapper whose parameters no longer match upstream's, as it would break other models' calls too."""
    if not hasattr(wrapper, "__wrapped__"):
        return
    stock = inspect.signature(wrapper).parameters
    in_order = [name for name, each in stock.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    kinds = {each.kind for each in stock.values()}
    is_opaque = kinds >= {inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD}  # another library's wrapper
    lost = [] if is_opaque else [name for name in reads if name not in stock]
    for position, (name, own) in enumerate(inspect.signature(wrapper, follow_wrapped=False).parameters.items()):
        if own.kind == own.KEYWORD_ONLY:
            fits = name in stock or own.VAR_KEYWORD in kinds
        elif own.kind != own.POSITIONAL_OR_KEYWORD or name in ("self", "cls"):
            fits = True
        else:
            fits = in_order[position] == name if position < len(in_order) else own.VAR_POSITIONAL in kinds
        if not fits:
            lost.append(name)
    if lost:
        raise TypeError(f"{wrapper.__qualname__}({', '.join(stock)}) has moved or dropped {', '.join(lost)}")


def _import_files(group: str) -> list[ModuleType]:
    top = importlib.import_module(f"hf_exq.patches.{group}")
    names = [f"{group}.{file.name}" for file in pkgutil.iter_modules(getattr(top, "__path__", []))]
    return [top, *(importlib.import_module(f"hf_exq.patches.{name}") for name in names if name not in GROUPS)]


def _try_files(group: str) -> PatchFailure | None:
    try:
        with contextlib.ExitStack() as undo:
            for file in _import_files(group):
                if hasattr(file, "install"):
                    file.install(Patcher(undo))
            undo.pop_all()
    except Exception as cause:
        return PatchFailure(group, cause)
    return None


def _install(group: str) -> PatchFailure | None:
    with _lock:  # This covers imports too, as two threads in upstream's circular imports can see half a module.
        if group not in _outcomes:
            failure = next(filter(None, map(_install, GROUPS[group].builds_on)), None) or _try_files(group)
            if failure and (guard := GROUPS[group].guard):
                require(guard)
            _outcomes[group] = failure
        return _outcomes[group]


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def versions() -> str:
    return ", ".join(map(_version, ("transformers", "peft", "accelerate", "torch")))


def _explain(group: str, reason: str) -> str:
    return (
        f"because its {group!r} patches do not fit the installed {versions()} ({reason}). "
        "Upgrade hf-exq, or go back to an earlier transformers and peft."
    )


def refusal(group: str, reason: str) -> PatchError:
    """Return the error for a group that was installed, but that upstream turns out to bypass."""
    return PatchError(f"hf-exq refuses {GROUPS[group].feature}, {_explain(group, reason)}")


def prepare(*groups: str) -> None:
    """Try to install the groups. An optional group's failure is logged, and any other is raised later by `require`."""
    for group in groups:
        if (failure := _install(group)) and GROUPS[group].without:
            warn_once(f"{GROUPS[group].feature} {GROUPS[group].without}, {failure}")


def require(group: str) -> None:
    """Install the group, or refuse its feature."""
    if failure := _install(group):
        raise PatchError(f"hf-exq refuses {GROUPS[group].feature}, {failure}") from failure.cause
