"""Install patches in groups: each once, when it is first needed, and whole or not at all."""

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
    feature: str
    is_for_speed: bool = False  # results are right without it


# A group is a file, or a folder less those of its files that are groups themselves.
GROUPS = {
    "loading": Group("loading a model"),
    "loading.device_maps": Group("an automatic device map or offloading to disk"),
    "tensor_parallel": Group("tensor parallelism"),
    "saving": Group("saving a quantized model"),
    "generation": Group("generation", is_for_speed=True),
    "adapters": Group("an adapter on a quantized model"),
    "adapters.lora_forward": Group("inference with a LoRA", is_for_speed=True),
}
# Python looks `from_pretrained` up before it evaluates `ExqConfig()`, so these cannot wait for that.
BEFORE_LOADING = ("loading", "tensor_parallel", "adapters")
FOR_LAYERS = ("saving", "generation", "adapters", "adapters.lora_forward")

_lock = threading.RLock()
_outcomes: dict[str, Exception | None] = {}  # why a group does not fit, or None once it is installed


class PatchError(RuntimeError):
    """A feature needs patches that do not fit the installed transformers or PEFT."""


class Patcher:
    """What a patch file's `install` gets. Whatever is set through it is put back if the group fails."""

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


def _check_parameters(wrapper: Any, reads: Collection[str]) -> None:
    """A wrapper whose parameters are no longer upstream's would break other models' calls too."""
    if not hasattr(wrapper, "__wrapped__"):
        return
    stock = inspect.signature(wrapper).parameters
    in_order = [name for name, each in stock.items() if each.kind <= each.POSITIONAL_OR_KEYWORD]
    kinds = {each.kind for each in stock.values()}
    lost = [] if inspect.Parameter.VAR_KEYWORD in kinds else [name for name in reads if name not in stock]
    for position, (name, own) in enumerate(inspect.signature(wrapper, follow_wrapped=False).parameters.items()):
        if own.kind == own.KEYWORD_ONLY:
            fits = name in stock or inspect.Parameter.VAR_KEYWORD in kinds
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


def _install(group: str) -> Exception | None:
    if group in _outcomes:
        return _outcomes[group]
    try:
        files = _import_files(group)  # outside our lock, which must not be held while waiting for Python's
        with _lock, contextlib.ExitStack() as undo:
            if group not in _outcomes:
                for file in files:
                    if hasattr(file, "install"):
                        file.install(Patcher(undo))
                undo.pop_all()
                _outcomes[group] = None
    except Exception as cause:
        _outcomes.setdefault(group, cause)
    return _outcomes[group]


def _version(package: str) -> str:
    try:
        return f"{package} {importlib.metadata.version(package)}"
    except importlib.metadata.PackageNotFoundError:
        return f"no {package}"


def explain(group: str, cause: Exception | str) -> str:
    """Completes "because ..."."""
    reason = cause if isinstance(cause, str) else f"{type(cause).__name__}: {cause}"
    versions = ", ".join(map(_version, ("transformers", "peft", "accelerate", "torch")))
    return (
        f"the {group!r} patches do not fit the installed {versions} ({reason}). "
        "Upgrade hf-exq, or install the releases of transformers and peft that it was tested with."
    )


def prepare(*groups: str) -> None:
    """Install those that fit. Of the others, those for speed are logged, and the rest are left to `require`."""
    for group in groups:
        if (cause := _install(group)) and GROUPS[group].is_for_speed:
            warn_once(f"{GROUPS[group].feature} is slower, because {explain(group, cause)}")


def require(group: str) -> None:
    """Install the group, or refuse its feature."""
    if cause := _install(group):
        raise PatchError(f"hf-exq refuses {GROUPS[group].feature}, because {explain(group, cause)}") from cause
