"""Opens models that were saved whole.

They name `rebuild`, or, if normd 0.1 saved them, the modules that are made up at the end of this
file. In those models a module's class had been replaced, and its options were its attributes.
"""

import functools
import sys
from types import ModuleType
from typing import Any

from .._local import Local
from ._eager.blocks import BlockEntry
from ._eager.entry import Options
from ._eager.norms import NormEntry


def rebuild(kind: type, role: str, *options: Any) -> Any:
    module: Any = object.__new__(kind)
    {"norm": NormEntry, "block": BlockEntry}[role](module, Options(*options)).attach()
    return module


def without_old_attributes(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: state[key] for key in state if key not in ("_accelerated", "_keep_dtype", "_recipe")
    }


def load_norm(module: Any, state: dict[str, Any]) -> None:
    options = Options(state["client"], state["_accelerated"], state["_keep_dtype"])
    vars(module).pop("__setstate__", None)
    module.__setstate__(without_old_attributes(state))
    del module.client
    NormEntry(module, options).attach()


def _rebuild_adapted(role: str, kind: type) -> Any:
    if role == "block":
        return rebuild(kind, role, Local())
    module: Any = object.__new__(kind)
    vars(module)["__setstate__"] = functools.partial(load_norm, module)
    return module


class _Recipe:
    """An old recipe is dropped, and the module is examined again."""

    def __new__(cls, *_fields: object) -> "_Recipe":
        return super().__new__(cls)


_NORMS = ["AxesNorm", "BatchNorm", "FrozenBatchNorm", "GroupNorm", "InstanceNorm", "SyncBatchNorm"]
_OLD_MODULES: dict[str, dict[str, object]] = {
    "_adapted": {"rebuild": _rebuild_adapted},
    "_library_norms": {"Recipe": _Recipe, **dict.fromkeys(_NORMS, "norm")},
    "_library_blocks": dict.fromkeys(["LibraryBlock", "Sequential"], "block"),
}
for _name, _contents in _OLD_MODULES.items():
    _module = ModuleType(f"{__package__}.{_name}")
    vars(_module).update(_contents)
    sys.modules[_module.__name__] = _module
