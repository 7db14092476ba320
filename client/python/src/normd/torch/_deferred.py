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

from . import _addends, _shortcut
from ._layer import Layer, State
from ._lazy import Lazy, resolved
from ._operator.autograd import route
from ._operator.settings import NO_ACTIVATION, Activation


def _relu(input: Any, inplace: bool = False) -> tuple[Any, Activation, bool]:
    return input, ("relu", 0.01), inplace


def _leaky_relu(
    input: Any, negative_slope: float = 0.01, inplace: bool = False
) -> tuple[Any, Activation, bool]:
    return input, ("leaky_relu", float(negative_slope)), inplace


def _silu(input: Any, inplace: bool = False) -> tuple[Any, Activation, bool]:
    return input, ("silu", 0.01), inplace


def _gelu(input: Any, approximate: str = "none") -> tuple[Any, Activation, bool]:
    return input, ({"none": "gelu", "tanh": "gelu_tanh"}[approximate], 0.01), False


# Each of these takes its function's arguments, and says what they ask for.
_ACTIVATIONS: dict[Any, Callable[..., tuple[Any, Activation, bool]]] = {
    F.relu: _relu,
    torch.relu: _relu,
    F.leaky_relu: _leaky_relu,
    F.silu: _silu,
    F.gelu: _gelu,
}

# The modules that do nothing but call one of those, with what each asks for.
_ACTIVATION_MODULES: dict[type, Callable[[Any], Activation]] = {
    nn.ReLU: lambda _: ("relu", 0.01),
    nn.LeakyReLU: lambda module: ("leaky_relu", float(module.negative_slope)),
    nn.SiLU: lambda _: ("silu", 0.01),
    nn.GELU: lambda module: _gelu(None, module.approximate)[1],
}

# Other libraries' modules of these names are given the Deferred, and call one of the functions.
_ACTIVATION_NAMES = {
    "ReLU",
    "LeakyReLU",
    "SiLU",
    "SiLUActivation",
    "GELU",
    "GELUActivation",
    "GELUTanh",
}

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class Deferred(Lazy):
    def __init__(
        self,
        layer: Layer,
        state: State,
        x: torch.Tensor,
        shortcut: _shortcut.Shortcut | None,
        source: _addends.Sum | None,
    ) -> None:
        """`source` holds an addend for x."""
        self._source = source
        self._layer, self._state, self._x, self._shortcut = layer, state, x, shortcut
        self._residual: torch.Tensor | None = None
        self._promotes = False
        # Copies share this, so that however often the norm runs, it updates its statistics once.
        self._runs = [0]

    def _run(self, activation: Activation) -> torch.Tensor:
        self._runs[0] += 1
        source = self._source
        addend = None if source is None else source.addend
        call = (self._state, self._x, self._residual, activation, self._promotes, addend)
        first = self._runs[0] == 1
        if not first or self._shortcut is None:
            return self._layer._normalize("kernels", *call, tracks=first)
        y, total = self._shortcut.run(self._layer, *call)
        if source is not None and source._value is None:
            source._value = total
        return y

    def _activate(self, activation: Activation, in_place: bool) -> torch.Tensor:
        y = self._run(activation)
        if in_place:
            self._value = y
        return y

    def _compute(self) -> torch.Tensor:
        return self._run(NO_ACTIVATION)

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

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if function in _ACTIVATIONS:
            deferred, activation, in_place = _ACTIVATIONS[function](*args, **kwargs or {})
            if deferred._value is None:
                return deferred._activate(activation, in_place)
        return super().__torch_function__(function, types, args, kwargs)


def is_unobserved(module: nn.Module) -> bool:
    """Whether calling the module would do nothing but run its class's forward."""
    # A module's attributes are much slower to read than its dictionary.
    fields = module.__dict__
    return not (
        fields["_forward_hooks"]
        or fields["_forward_pre_hooks"]
        or fields["_backward_hooks"]
        or fields["_backward_pre_hooks"]
        or fields.get("_compiled_call_impl")
        or "forward" in fields
        or fields.get("gradient_checkpointing")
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


def defer(layer: Layer, given: Any) -> Any:
    source = given if type(given) is _addends.Sum else None
    x = resolved(given) if source is None else source.x
    shortcut, state = _shortcut.find(layer, x)
    if source is not None and not (shortcut is not None and source.suits(shortcut.settings)):
        return defer(layer, source.resolve())
    if shortcut is None:
        way, state = layer._route(x)
        if way != "kernels":
            return layer._forward(x)
    value = Deferred(layer, state, x, shortcut, source)
    for module in layer._tail():
        value = call_module(module, value)
    return value


def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls one part of a block. Its first argument, and its result, may be deferred."""
    if len(args) != 1 or kwargs:
        return module(*map(resolved, args), **{name: resolved(one) for name, one in kwargs.items()})
    (value,) = args
    kind = type(module)
    if issubclass(kind, Layer):
        return defer(module, value) if is_unobserved(module) else module(resolved(value))
    if issubclass(kind, Block) and is_unobserved(module):
        return module._run(value)
    if type(value) is torch.Tensor:
        return value if _does_nothing(module) and is_unobserved(module) else module(value)
    if type(value) is Deferred and is_unobserved(module):
        if kind in _ACTIVATION_MODULES and value._value is None:
            in_place = bool(module.__dict__.get("inplace"))
            return value._activate(_ACTIVATION_MODULES[kind](module), in_place)
        if _does_nothing(module):
            return value
        if kind.__name__ in _ACTIVATION_NAMES:
            return module.forward(value)
    return module(resolved(value))


def call_before_norm(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """As call_module, for a part whose output reaches a norm, perhaps by way of an addition."""
    if type(module) in _addends.CONVOLUTIONS and len(args) == 1 and is_unobserved(module):
        return _addends.convolve(module, resolved(args[0]))
    return _addends.awaiting_addend(call_module(module, *args, **kwargs))
