"""After a bare `import hf_exq`, install the patches at the first `from_pretrained`.

The import must stay quick and work without torch, so it cannot install them itself. It leaves a trigger in place of
that method instead: at once if transformers or PEFT has been imported, and otherwise when it is.
"""

import functools
import re
import sys
import threading
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from hf_exq import patching

# PEFT needs a trigger too: in `PeftModel.from_pretrained(load_base(), ...)`, Python looks its method up first.
# So do the Auto classes, which would otherwise read a GGUF file's config or tokenizer in transformers' way.
_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "transformers.models.auto.modeling_auto": r"AutoModel\w*",
    "transformers.models.auto.configuration_auto": "AutoConfig",
    "transformers.models.auto.tokenization_auto": "AutoTokenizer",
    "peft.peft_model": "PeftModel",
}
_lock = threading.Lock()  # Nothing may be imported while this is held.


class _Trigger:
    def __init__(self, owner: Any) -> None:
        self.owner, self.stock, self.is_removed = owner, vars(owner)["from_pretrained"], False

        @functools.wraps(self.stock.__func__)
        def from_pretrained(*args: Any, **kwargs: Any) -> Any:
            install_patches()
            return (vars(owner)["from_pretrained"] if self.is_removed else self.stock).__func__(*args, **kwargs)

        owner.from_pretrained = self.method = classmethod(from_pretrained)

    def remove(self) -> None:
        """Restore the stock method. A trigger that has since been wrapped must stay, and only passes calls on."""
        if vars(self.owner).get("from_pretrained") is self.method:
            self.owner.from_pretrained, self.is_removed = self.stock, True


class _ImportWatcher:
    """A finder on `sys.meta_path` that sets a trigger once another finder's module has been imported."""

    def __init__(self) -> None:
        self.triggers: dict[Any, _Trigger] = {}
        self.is_done = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _CLASSES or self.is_done:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        if (spec := next(filter(None, specs), None)) and spec.loader:
            stock = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                stock(module)
                self.set_trigger(module.__name__)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec

    def set_trigger(self, module: str) -> None:
        members = list(getattr(sys.modules.get(module), "__dict__", {}).items()) if module in _CLASSES else []
        for owner in (owner for name, owner in members if re.fullmatch(_CLASSES[module], name)):
            is_known = isinstance(vars(owner).get("from_pretrained"), classmethod)
            with _lock:
                if is_known and not self.is_done and owner not in self.triggers:
                    self.triggers[owner] = _Trigger(owner)


_watcher = _ImportWatcher()


def wait_for_first_use() -> None:
    if _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    for module in _CLASSES:
        _watcher.set_trigger(module)


def install_patches() -> None:
    """Replace the triggers with the patches that `from_pretrained` needs."""
    with _lock:
        _watcher.is_done = True
        while _watcher.triggers:
            _watcher.triggers.popitem()[1].remove()
    patching.prepare(*patching.BEFORE_LOADING)
