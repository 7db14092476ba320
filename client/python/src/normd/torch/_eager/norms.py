"""Runs a norm module on the kernels, alone or with what a block has joined to it.

A norm can take the GPU less time than Python takes to decide how to run it. So `_plan` decides once
for each key, and after that a call gathers its key and its tensors, and goes to the native module.
"""

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _layers
from .._fusion import Activation
from .._operator import native, passes
from .._operator.autograd import Outputs, needs_x, record
from .._operator.composite import activate
from .._operator.settings import DTYPE_NAMES, FORWARD_INPUTS, Settings
from .entry import Entry, Options, all_are_observed, has_saving_hooks, is_observed
from .origins import FUNCTIONAL, functions, is_known, methods_of
from .probe import probe, restride, same_places
from .recipes import TAIL, constants_of, find_recipe, isolated, twin_of

PLAIN = (Tensor, nn.Parameter)
LEAST_RECORDED_BYTES = 16 << 20

# These are for a timm layer's own tail. A block's activations are found in its graph.
_ACTIVATIONS: dict[type, Callable[[Any], Activation]] = {
    nn.Identity: lambda _: Activation(),
    nn.ReLU: lambda _: Activation("relu"),
    nn.LeakyReLU: lambda module: Activation("leaky_relu", float(module.negative_slope)),
    nn.SiLU: lambda _: Activation("silu"),
    nn.ReLU6: lambda _: Activation("relu6"),
    nn.Hardswish: lambda _: Activation("hardswish"),
    nn.GELU: lambda module: Activation("gelu" if module.approximate == "none" else "gelu_tanh"),
}
_is_known = functools.lru_cache(256)(is_known)


class Fusion(NamedTuple):
    activation: Activation = Activation()
    #: As in Ending.
    add: Any = None
    #: Whether x + addend has other users.
    sums: bool = False
    #: Whether the block is sure that nothing will overwrite the norm's input.
    private: bool = False

    def finish(self, y: Any, residual: Any) -> Any:
        """Runs what follows the norm on PyTorch's own code."""
        return activate(self.add(y, residual) if self.add else y, *self.activation)


ALONE = Fusion()


def _requires_grad(value: Any) -> bool:
    return getattr(value, "requires_grad", False)


def _autocast() -> tuple[object, ...]:
    return tuple(
        torch.is_autocast_enabled(one) and torch.get_autocast_dtype(one) for one in ("cuda", "cpu")
    )


def _tail_of(module: Any) -> Activation | None:
    """The activation that does all that the module's own parts do, if there is one."""
    found = []
    for part in module._modules.values():
        kind = type(part)
        if kind not in _ACTIVATIONS or is_observed(part.__dict__) or not _is_known(kind.forward):
            return None
        found.append(_ACTIVATIONS[kind](part))
    return found[-1] if found and found[:-1] in ([], [Activation()]) else None


class NormEntry(Entry):
    role = "norm"
    _recipe: Any = None

    def __init__(self, module: nn.Module, options: Options) -> None:
        super().__init__(module, options)
        self._takes_steps = not options.accelerated or isinstance(module, nn.SyncBatchNorm)

    def _examine(self, module: Any) -> None:
        """This waits for the first call, because a copy's attributes come after its entry."""
        recipe = find_recipe(module)
        names = methods_of(type(module))
        self._constants = operator.itemgetter(*constants_of(module))
        self._methods, self._helpers = operator.attrgetter(*names), names[1:]
        # A string keeps its hash, and an interned one is compared by its address.
        self._identity = sys.intern(repr((recipe, constants_of(module), *self.options[1:])))
        self._recipe = False if isinstance(recipe, str) else recipe

    def _original(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        y = type(module).forward(module, *args, **kwargs)
        x = args[0] if args else None
        if self.options.keep_dtype and torch._C._is_any_autocast_enabled() and type(x) is Tensor:
            return y.to(x.dtype) if x.itemsize == 2 and torch.is_tensor(y) else y
        return y

    def forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        y = None
        if len(args) == 1 and not kwargs and type(args[0]) in PLAIN:
            if module._modules or self._takes_steps:
                y = self._run_in_steps(module, args[0])
            elif outputs := self.normalize(module, args[0], None, None, ALONE):
                return outputs[0]
        return self._original(module, *args, **kwargs) if y is None else y

    def _run_in_steps(self, module: Any, x: Tensor) -> Any:
        """This is for a norm that has a tail, or that goes to a client by the long way."""
        client = self.options.client
        if not self.options.accelerated or _layers.group_of(module):
            recipe = find_recipe(module)
            y = (
                None
                if isinstance(recipe, str)
                else _layers.run(module, recipe, client._key if client else "", x)
            )
        elif "parametrizations" in module._modules:
            return None
        elif not (all_are_observed() or has_saving_hooks()) and (activation := _tail_of(module)):
            return (self.normalize(module, x, None, None, Fusion(activation)) or [None])[0]
        else:
            y = (self.normalize(module, x, None, None, ALONE) or [None])[0]
        for name in TAIL if y is not None else ():
            y = module._modules[name](y) if name in module._modules else y
        return y

    def normalize(
        self, module: Any, x: Any, addend: Any, residual: Any, fusion: Fusion
    ) -> Outputs | None:
        """Gives y and the sum, or None if PyTorch's own code should run."""
        if self._recipe is None:
            self._examine(module)
        recipe, fields = self._recipe, module.__dict__
        if not recipe or (self._helpers and not fields.keys().isdisjoint(self._helpers)):
            return None
        if torch._C._is_torch_function_mode_enabled():
            with torch._C.DisableTorchFunction():
                return self.normalize(module, x, addend, residual, fusion)
        weight, bias, mean, variance = _layers.tensors_of(module, recipe.tensors)
        momentum = counter = None
        if mean is not None and fields["training"] and recipe.kind != "frozen":
            counter = _layers.counter_of(module, recipe)
            momentum = _layers.momentum_of(module, counter)
            if not 0 <= momentum <= 1:
                return None
        elif recipe.last_axes == 0 and recipe.kind in ("layer", "rms"):
            weight, bias = _layers.along_channels(weight, x), _layers.along_channels(bias, x)
        inputs = (x, weight, bias, residual, addend)
        records = torch.is_grad_enabled() and any(map(_requires_grad, inputs))
        try:
            key = (
                self._identity,
                self._constants(fields),
                self._methods(type(module)),
                functions(FUNCTIONAL),
                native.is_distributed(),
                torch._C._is_any_autocast_enabled() and _autocast(),
                fusion,
                records,
            )
            results = native.call(self._plan, key, momentum, *inputs, None, mean, variance)
        except (KeyError, TypeError):
            # An attribute has gone, or has become something that cannot be part of a key.
            return None
        if results is None:
            return None
        (settings, copies), y, total, mean, inv_variance, _ = results
        # A recomputation may stop once the tensors are saved, so the count comes first.
        if counter is not None:
            counter.add_(1)
        if not records:
            return y, total
        rest = (settings, None, y, total, mean, inv_variance)
        copies = copies and needs_x(settings, x, weight)
        y, total = record(x.clone() if copies and total is None else x, *inputs[1:], rest)
        return y, total.clone() if copies and total is not None else total

    def _plan(self, key: tuple[Any, ...], *tensors: Any) -> Any:
        module, recipe, (fusion, records) = self._module(), self._recipe, key[-2:]
        x, _, _, residual, addend, *_ = tensors
        if find_recipe(module) != recipe or not _suit_the_kernels(tensors):
            return None
        if (recipe.ranks and x.dim() not in recipe.ranks) or _layers.group_of(module):
            return None
        if recipe.kind == "instance" and x.dim() == module._get_no_batch_dim():
            return None
        settings = _layers.settings_of(module, recipe, "local", x)
        whole = addend is not None and addend.shape == x.shape
        if records and addend is None and fusion == ALONE and _is_brief(module, x):
            return None
        if not _pays(settings, x, addend, residual):
            return None
        axes = [axis % x.dim() for axis in settings.axes or (1,)]
        with isolated():
            norm = functools.partial(
                self._original, twin_of(module, lambda one: one.detach().clone())
            )
            outcome = probe(norm, fusion.finish, (x, addend, residual), axes, records)
        if outcome is None:
            return None
        (dtype, strides), (sum_dtype, sum_strides) = outcome.layouts
        if (
            self.options.channels_last
            and x.dim() > 3
            and x.stride(1) == 1
            and not settings.last_axes
        ):
            strides = restride(x, x.shape)
        names: list[str | None] = list(FORWARD_INPUTS[:-1])
        # The kernels round the sum to the type of x, and lay it out as y.
        if whole and sum_dtype != x.dtype:
            names[0], names[4], x = "addend", "x", addend
        sums = whole or (fusion.sums and addend is not None)
        if (
            sum_dtype != x.dtype
            or dtype not in DTYPE_NAMES
            or (sums and not same_places(x.shape, strides, sum_strides))
        ):
            return None
        tracks = tensors[6] is not None and _layers.uses_running_pair(module, recipe)
        if not tracks:
            names[6:] = None, None
        name, alpha = fusion.activation
        settings = settings._replace(dtype=dtype, activation=name, alpha=alpha, sums=sums)
        # Some norms keep only a converted copy of x, so their callers may overwrite x itself.
        trusted = fusion.private or (self.options.keep_dtype and key[-3])
        note = settings, records and not (outcome.keeps_input or trusted)
        outputs, updates = passes.forward_outputs(settings, records), tracks and not settings.frozen
        try:
            return native.plan(
                "Forward", settings, dtype, names, tensors, outputs, strides, updates, note
            )
        except ValueError:
            return None


def _suit_the_kernels(tensors: tuple[Any, ...]) -> bool:
    x = tensors[0]
    typed = all(one is None or one.dtype in DTYPE_NAMES for one in tensors)
    # The GPU has no tuned kernels for float64.
    placed = x.is_cpu or (x.is_cuda and x.dtype != torch.float64)
    return bool(typed and placed and x.numel() > 0 and x.dim() > 0)


def _is_brief(module: nn.Module, x: Any) -> bool:
    """Whether PyTorch's one kernel takes less time than Python would take to record ours."""
    is_one_kernel = isinstance(module, nn.LayerNorm | nn.RMSNorm)
    return bool(is_one_kernel and x.is_cuda and x.nbytes < LEAST_RECORDED_BYTES)


def _pays(settings: Settings, x: Any, addend: Any, residual: Any) -> bool:
    """Whether one call of the kernels is faster than PyTorch's code for the same work."""
    if residual is not None and residual.shape != x.shape:
        return False
    if addend is None:
        return True
    if addend.shape == x.shape:
        return settings.last_axes == 1 and x.stride(-1) == addend.stride(-1) == 1
    samples = (1,) if settings.kind == "batch" else (1, len(x))
    per_channel = [(n, *x.shape[1:2]) + (1,) * (x.dim() - 2) for n in samples]
    return not settings.axes and addend.shape in per_channel
