"""Gives another library's module a class that has one of our adapters before its own.

A model that was saved whole names `rebuild` and the adapters, so they must keep their names.
"""

from typing import Any


class Adapted:
    """Such a class is made at run time, and so is pickled as the two that it is made of."""

    _adapter: type
    _original_class: Any

    def __reduce_ex__(self: Any, _protocol: object) -> tuple[Any, ...]:
        return rebuild, (self._adapter, self._original_class), self.__getstate__()


_CLASSES: dict[tuple[type, type], type] = {}


def adapted_class(adapter: type, original: type) -> type:
    # Libraries tell some modules apart by the name of their class, so that stays.
    fields = {"_adapter": adapter, "_original_class": original, "__module__": __name__}
    if (adapter, original) not in _CLASSES:
        _CLASSES[adapter, original] = type(original.__name__, (Adapted, adapter, original), fields)
    return _CLASSES[adapter, original]


def rebuild(adapter: type, original: type) -> Any:
    return object.__new__(adapted_class(adapter, original))


def library_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
