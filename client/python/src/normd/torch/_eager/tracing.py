"""Turns a known block's forward into a graph, in which its parts are called on real tensors.

The forward runs once, on proxies and on a stand-in for `self`. Those reach only known code: any
other part becomes one node. Whatever the graph could not repeat ends the attempt.
"""

import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import fx, nn
from torch.utils._pytree import tree_any

from .._fusion import ACTIVATIONS
from .entry import entry_of, is_observed
from .origins import author_of, is_constant, is_known

# These would make the graph depend on something that no guard watches.
_UNTRACEABLE_NAMES = {"type", "getattr", "is_tensor", "random", "autocast", "os"}


class Untraceable(Exception):
    pass


def is_plain(module: nn.Module) -> bool:
    """Whether calling the module does nothing but run its class's forward."""
    return type(module).__call__ is nn.Module.__call__ and not is_observed(module.__dict__)


class Reads:
    """What a trace has read of one module. The graph holds for as long as `now` stays the same."""

    def __init__(self) -> None:
        self.attributes = ["_compiled_call_impl"]
        self.methods = ["forward"]

    def now(self, module: Any) -> tuple[object, ...]:
        fields, kind = module.__dict__, type(module)
        return (
            kind,
            tuple(fields["_modules"].values()),
            [getattr(kind, name) for name in self.methods],
            [fields.get(name) for name in self.attributes],
        )


class _Proxy(fx.Proxy):
    def _in_place(self, function: Any, other: Any) -> Any:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    # Without these, Python would take a write in place for one that makes a new tensor.
    __iadd__ = functools.partialmethod(_in_place, operator.iadd)
    __isub__ = functools.partialmethod(_in_place, operator.isub)
    __imul__ = functools.partialmethod(_in_place, operator.imul)
    __itruediv__ = functools.partialmethod(_in_place, operator.itruediv)


class _OnlyProxies(torch.overrides.TorchFunctionMode):
    """A call with no proxy in it, such as one for a random number, would be left out."""

    def __torch_function__(
        self, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not tree_any(lambda one: isinstance(one, fx.Proxy), (args, kwargs)):
            raise Untraceable(f"it calls {function.__name__}")
        return function(*args, **kwargs or {})


class _StandIn:
    def __init__(self, trace: "Trace", module: nn.Module) -> None:
        vars(self).update(_normd_trace=trace, _normd_module=module)

    def __getattr__(self, name: str) -> Any:
        return self._normd_trace.attribute(self._normd_module, name)

    def __setattr__(self, name: str, value: object) -> None:
        raise Untraceable(f"it sets {name}")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._normd_trace.call(self._normd_module, args, kwargs)

    def __iter__(self) -> Iterator[Any]:
        if type(self._normd_module).__iter__ not in (
            nn.Sequential.__iter__,
            nn.ModuleList.__iter__,
        ):
            raise Untraceable("it has a container of its own")
        self._normd_trace.reads_of(self._normd_module)
        return (_StandIn(self._normd_trace, part) for part in self._normd_module)

    def __bool__(self) -> bool:
        return not hasattr(type(self._normd_module), "__len__") or any(True for _ in self)


class Trace(fx.proxy.GraphAppendingTracer):
    """The graph takes the block's arguments, and then the objects in `parts`."""

    def __init__(self, opens: Callable[[nn.Module], bool]) -> None:
        """`opens` says whether a part's own forward is to be traced too."""
        super().__init__(fx.Graph())
        self._opens = opens
        self._types: dict[fx.Node, type] = {}
        self.parts: dict[fx.Node, Any] = {}
        self.reads: dict[nn.Module, Reads] = {}

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

    def part(self, value: object) -> fx.Node:
        node = self.graph.placeholder(f"part{len(self.parts)}")
        self.parts[node] = value
        return node

    def reads_of(self, module: nn.Module) -> Reads:
        return self.reads.setdefault(module, Reads())

    def run(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Each argument is True, False or None, or else the type of one."""

        def argument(given: Any) -> Any:
            if not isinstance(given, type):
                return given
            node = self.graph.placeholder(f"given{len(self._types)}")
            self._types[node] = given
            return self.proxy(node)

        args, kwargs = (
            list(map(argument, args)),
            {name: argument(one) for name, one in kwargs.items()},
        )
        with _OnlyProxies():
            result = self._method(module, "forward")(*args, **kwargs)
        self.graph.output(self.create_arg(result))

    def _isinstance(self, value: object, kinds: Any) -> bool:
        if isinstance(value, _StandIn):
            self.reads_of(value._normd_module)
            return isinstance(value._normd_module, kinds)
        if not isinstance(value, fx.Proxy):
            return isinstance(value, kinds)
        if value.node not in self._types:
            raise Untraceable("it asks for the type of a part's output")
        return issubclass(self._types[value.node], kinds)

    def _method(self, module: nn.Module, name: str) -> Any:
        outer, reads = inspect.getattr_static(type(module), name), self.reads_of(module)
        reads.methods.append(name)
        # transformers has one wrapper that checkpoints on request, and one that renames arguments.
        if author_of(outer) == "transformers.modeling_layers":
            reads.attributes.append("gradient_checkpointing")
            outer = outer if module.gradient_checkpointing else outer.__wrapped__
        renames = author_of(outer) == "transformers.utils.deprecation"
        function = outer.__wrapped__ if renames else outer
        refused = _UNTRACEABLE_NAMES.union(["isinstance"] * renames)
        if not is_known(function) or refused & set(function.__code__.co_names):
            raise Untraceable(f"normd does not know its {name}")
        if renames:
            return functools.partial(outer, _StandIn(self, module))
        scope = function.__globals__ | {"isinstance": self._isinstance}
        copy = FunctionType(
            function.__code__, scope, name, function.__defaults__, function.__closure__
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        return functools.partial(copy, _StandIn(self, module))

    def attribute(self, module: nn.Module, name: str) -> Any:
        fields = vars(module)
        self.reads_of(module).attributes.append(name)
        if name not in fields and name in module._modules:
            part = module._modules[name]
            return None if part is None else _StandIn(self, part)
        if name not in fields and hasattr(type(module), name):
            return self._method(module, name)
        value = getattr(module, name)
        function = value.func if isinstance(value, functools.partial) else value
        if not is_constant(value) and not any(function is one for one in ACTIVATIONS):
            raise Untraceable(f"it reads {name}")
        return value

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._opens(module) and (entry_of(module) or not module._compiled_call_impl):
            self.reads_of(module)
            count = len(self.graph.nodes)
            try:
                if is_plain(module):
                    return self._method(module, "forward")(*args, **kwargs)
            except Exception:
                for node in reversed(list(self.graph.nodes)[count:]):
                    self.parts.pop(node, None)
                    self.graph.erase_node(node)
        return self.create_proxy(
            "call_method", "__call__", (self.proxy(self.part(module)), *args), kwargs
        )
