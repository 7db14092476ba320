"""Fuses a norm with what follows it, by putting the norm off until that is known.

Inside a block that `accelerate` has adapted, a norm layer gives a Deferred in place of its output.
Adding a tensor to that is noted, and an activation then runs all three as one call. Any other use
runs the norm as it stands, so a block's own code gets the numbers that it would have got.
"""

import copy
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from . import _shortcut
from ._function import route
from ._layer import Layer, State
from ._settings import NO_ACTIVATION, Activation


def _relu(input: Any, inplace: bool = False) -> tuple[Any, Activation, bool]:
    return input, ("relu", 0.01), inplace


def _leaky_relu(
    input: Any, negative_slope: float = 0.01, inplace: bool = False
) -> tuple[Any, Activation, bool]:
    return input, ("leaky_relu", negative_slope), inplace


def _silu(input: Any, inplace: bool = False) -> tuple[Any, Activation, bool]:
    return input, ("silu", 0.01), inplace


# Each of these takes its function's arguments, and says what they ask for.
_ACTIVATIONS: dict[Any, Callable[..., tuple[Any, Activation, bool]]] = {
    F.relu: _relu,
    torch.relu: _relu,
    F.leaky_relu: _leaky_relu,
    F.silu: _silu,
}

# The modules that do nothing but call one of those, with what each asks for.
_ACTIVATION_MODULES: dict[type, Callable[[Any], Activation]] = {
    nn.ReLU: lambda _: ("relu", 0.01),
    nn.LeakyReLU: lambda module: ("leaky_relu", module.negative_slope),
    nn.SiLU: lambda _: ("silu", 0.01),
}

# Other libraries' modules of these names are given the Deferred, and call one of the functions.
_ACTIVATION_NAMES = {"ReLU", "LeakyReLU", "SiLU", "SiLUActivation"}

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class Deferred:
    def __init__(
        self, layer: Layer, state: State, x: torch.Tensor, shortcut: _shortcut.Shortcut | None
    ) -> None:
        self._layer, self._state, self._x, self._shortcut = layer, state, x, shortcut
        self._residual: torch.Tensor | None = None
        self._promotes = False
        self._value: torch.Tensor | None = None
        # Copies share this, so that however often the norm runs, it updates its statistics once.
        self._runs = [0]

    def _run(self, activation: Activation) -> torch.Tensor:
        self._runs[0] += 1
        call = (self._state, self._x, self._residual, activation, self._promotes)
        first = self._runs[0] == 1
        if first and self._shortcut is not None:
            return self._shortcut.run(self._layer, *call)
        return self._layer._normalize("kernels", *call, tracks=first)

    def _activate(self, activation: Activation, in_place: bool) -> torch.Tensor:
        y = self._run(activation)
        if in_place:
            self._value = y
        return y

    def resolve(self) -> torch.Tensor:
        if self._value is None:
            self._value = self._run(NO_ACTIVATION)
        return self._value

    def _can_add(self, other: Any) -> bool:
        return (
            self._value is None
            and self._residual is None
            and type(other) is torch.Tensor
            and route("local", (other,)) == "kernels"
            and (other.shape, other.device) == (self._x.shape, self._x.device)
        )

    def __add__(self, other: Any) -> Any:
        other = resolved(other)
        if not self._can_add(other):
            return self.resolve() + other
        total = copy.copy(self)
        total._residual, total._promotes = other, True
        return total

    __radd__ = __add__

    def __iadd__(self, other: Any) -> Any:
        other = resolved(other)
        if not self._can_add(other):
            return self.resolve().add_(other)
        self._residual = other
        return self

    def __copy__(self) -> "Deferred":
        twin = object.__new__(Deferred)
        vars(twin).update(vars(self))
        return twin

    def __getattr__(self, name: str) -> Any:
        return getattr(self.resolve(), name)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _ACTIVATIONS:
            deferred, activation, in_place = _ACTIVATIONS[function](*args, **kwargs)
            if deferred._value is None:
                return deferred._activate(activation, in_place)
        if function is torch.Tensor.add and len(args) == 2 and not kwargs:
            return args[1] + args[0] if isinstance(args[1], Deferred) else args[0] + args[1]
        args, kwargs = tree_map_only(Deferred, Deferred.resolve, (args, kwargs))
        return function(*args, **kwargs)


def _pass_on(name: str) -> None:
    def method(self: Deferred, *others: Any) -> Any:
        return getattr(self.resolve(), name)(*map(resolved, others))

    setattr(Deferred, name, method)


# Python looks operators up on the class, past __getattr__.
for _name in ("sub", "mul", "truediv", "pow", "matmul"):
    for _form in ("", "r", "i"):
        _pass_on(f"__{_form}{_name}__")
for _name in ("neg", "getitem", "setitem", "len", "lt", "le", "gt", "ge"):
    _pass_on(f"__{_name}__")


def resolved(value: Any) -> Any:
    return value.resolve() if type(value) is Deferred else value


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling the module would do nothing but run its class's forward."""
    return not (
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or module._compiled_call_impl
        or "forward" in module.__dict__
        or module.__dict__.get("gradient_checkpointing")
        or type(module).__call__ is not nn.Module.__call__
    )


def may_fuse() -> bool:
    """Global hooks must see every module's output, and the compiler does its own fusing."""
    hooks = nn.modules.module
    return not (
        torch.compiler.is_compiling()
        or hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def _does_nothing(module: nn.Module) -> bool:
    kind = type(module)
    return kind is nn.Identity or (kind in _DROPOUTS and not (module.training and module.p))


class Block:
    """This goes before the class of a module whose parts are fused."""

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        """As the original forward, but the result may be deferred."""
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if not may_fuse():
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        result = self._run(*args, **kwargs)
        return tuple(map(resolved, result)) if type(result) is tuple else resolved(result)


def defer(layer: Layer, x: torch.Tensor) -> Any:
    shortcut, state = _shortcut.find(layer, x)
    if shortcut is None:
        way, state = layer._route(x)
        if way != "kernels":
            return layer._forward(x)
    value = Deferred(layer, state, x, shortcut)
    for module in layer._tail():
        value = call_module(module, value)
    return value


def call_module(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Calls one part of a block. Its first argument, and its result, may be deferred."""
    if len(args) != 1 or kwargs:
        return module(*map(resolved, args), **{name: resolved(one) for name, one in kwargs.items()})
    (value,) = args
    if isinstance(module, Layer):
        return defer(module, resolved(value)) if is_unobserved(module) else module(resolved(value))
    if isinstance(module, Block) and is_unobserved(module):
        return module._run(value)
    if type(value) is not Deferred:
        return module(value)
    if is_unobserved(module):
        kind = type(module)
        if kind in _ACTIVATION_MODULES and value._value is None:
            return value._activate(_ACTIVATION_MODULES[kind](module), bool(module.inplace))
        if _does_nothing(module):
            return value
        if kind.__name__ in _ACTIVATION_NAMES:
            return module.forward(value)
    return module(value.resolve())
