"""A value that stands for a tensor inside a fused block, and computes it only when it must."""

from typing import Any

import torch
from torch.utils._pytree import tree_map_only


class Lazy:
    """Any use that a subclass does not know resolves it, so a block's own code gets its numbers."""

    _value: torch.Tensor | None = None

    def _compute(self) -> torch.Tensor:
        raise NotImplementedError

    def resolve(self) -> torch.Tensor:
        if self._value is None:
            self._value = self._compute()
        return self._value

    def __getattr__(self, name: str) -> Any:
        return getattr(self.resolve(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function is torch.Tensor.add and len(args) == 2 and not kwargs:
            return args[1] + args[0] if isinstance(args[1], Lazy) else args[0] + args[1]
        args, kwargs = tree_map_only(Lazy, Lazy.resolve, (args, kwargs or {}))
        return function(*args, **kwargs)


def _pass_on(name: str) -> None:
    def method(self: Lazy, *others: Any) -> Any:
        return getattr(self.resolve(), name)(*map(resolved, others))

    setattr(Lazy, name, method)


# Python looks operators up on the class, past __getattr__.
for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    for _form in ("", "r", "i"):
        _pass_on(f"__{_form}{_name}__")
for _name in ("neg", "getitem", "setitem", "len", "lt", "le", "gt", "ge"):
    _pass_on(f"__{_name}__")


def resolved(value: Any) -> Any:
    return value.resolve() if isinstance(value, Lazy) else value
