"""Repeats an accelerated layer's call at little cost to the host.

A norm can take the GPU less time than Python takes to decide how to run it. So each decision is
made once for everything that it depends on, and after that a pass is a lookup and a launch.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ._operator import native as _local
from ._operator import passes as _passes
from ._operator.autograd import gradients, is_plain_eager, needed_gradients, route, save
from ._operator.passes import OptionalTensor, Outputs
from ._operator.settings import Activation, Settings

_MOST_SHORTCUTS = 4096

_Key = tuple[object, ...]


def _key(start: list[object], tensors: Iterable[OptionalTensor]) -> _Key | None:
    """Adds to `start` all that decides how the tensors are handled."""
    try:
        for one in tensors:
            start.append(
                None
                if one is None
                else (type(one), one.dtype, one.device, one.shape, one.stride(), one.is_neg())
            )
    except RuntimeError:
        # A sparse or nested tensor has no strides.
        return None
    return tuple(start)


class _Passes(NamedTuple):
    settings: Settings
    forward: _local.Plan
    #: None stands for a backward pass that must take the long way.
    backward: dict[_Key | None, _local.Plan | None]


def _backward_plan(ctx: Any, tensors: tuple[Any, ...]) -> _local.Plan | None:
    wanted = tuple(itertools.compress(_passes.GRADIENTS, needed_gradients(ctx)))
    if route(ctx.settings.client, tensors) != "kernels":
        return None
    dtype = _passes.gradient_dtype(tensors[0], tensors[3])
    return _local.plan_for(
        "Backward", ctx.settings, dtype, _passes.BACKWARD_INPUTS, tensors, wanted
    )


class _Recorded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Outputs:
        (ctx.settings, plan, ctx.plans), tensors = arguments[-1]
        ctx.group = None
        results = _local.launch(plan, tensors)
        total = results.get("sum")
        save(ctx, tensors[:6], total, results.get("saved_mean"), results["saved_inv_variance"])
        return results["y"], total

    @staticmethod
    def backward(ctx: Any, dy: OptionalTensor, dsum: OptionalTensor) -> tuple[OptionalTensor, ...]:
        saved = ctx.saved_tensors
        if dy is not None and is_plain_eager() and not torch.is_grad_enabled():
            # A hook on saved tensors may give them back in another layout.
            tensors = (*saved, dy, dsum)
            key = _key([ctx.needs_input_grad, _local.is_distributed()], tensors)
            plan = ctx.plans.get(key, False)
            if plan is False:
                plan = ctx.plans[key] = _backward_plan(ctx, tensors)
            if plan:
                results = _local.launch(plan, tensors)
                if ctx.whole_addend:
                    results["daddend"] = results.get("dx")  # type: ignore[assignment]
                return *map(results.get, _passes.GRADIENTS), None
        return *gradients(ctx, saved, dy, dsum), None


class Shortcut:
    """The plans for one configuration of a layer and its input, by what is fused with it."""

    def __init__(self, settings: Settings, counts: bool) -> None:
        self.settings, self._counts = settings, counts
        self._passes: dict[_Key | None, _Passes] = {}

    def _plan(
        self, tensors: tuple[Any, ...], activation: Activation, promotes: bool, records: bool
    ) -> _Passes:
        settings = self.settings.fused(tensors[3], activation, promotes)
        settings = settings._replace(sums=tensors[4] is not None and settings.last_axes > 0)
        plan = _local.plan_for(
            "Forward",
            settings,
            settings.dtype,
            _passes.FORWARD_INPUTS,
            (*tensors, None),
            _passes.forward_outputs(settings, records),
            tensors[6] is not None and not settings.frozen,
        )
        return _Passes(settings, plan, {})

    def run(
        self,
        layer: Any,
        state: tuple[OptionalTensor, ...],
        x: torch.Tensor,
        residual: OptionalTensor,
        activation: Activation,
        promotes: bool,
        addend: OptionalTensor = None,
    ) -> Outputs:
        """As the layer's `_normalize`, and a norm over the last axes gives the sum with y.

        The kernels must be able to take the residual and the addend.
        """
        weight, bias, running_mean, running_var = state
        tensors = (x, weight, bias, residual, addend, None, running_mean, running_var)
        records = torch.is_grad_enabled() and (
            x.requires_grad or any(one is not None and one.requires_grad for one in tensors[1:5])
        )
        key: _Key | None = (activation, promotes, records)
        if residual is not None or addend is not None:
            key = _key([key], (residual, addend))
        passes = self._passes.get(key)
        if passes is None:
            passes = self._passes[key] = self._plan(tensors, activation, promotes, records)
        outputs: Outputs
        if records:
            outputs = _Recorded.apply(x, weight, bias, residual, addend, (passes, tensors))
        else:
            results = _local.launch(passes.forward, tensors)
            outputs = results["y"], results.get("sum")
        if self._counts:
            layer.num_batches_tracked.add_(1)
        return outputs


# None stands for a call that must take the long way.
_SHORTCUTS: dict[_Key | None, Shortcut | None] = {}


def find(layer: Any, x: torch.Tensor) -> tuple[Shortcut | None, Any]:
    """Gives None if the call must take the long way. With a shortcut comes the layer's state."""
    if not (layer._accelerated and type(x) is torch.Tensor and is_plain_eager()):
        return None, None
    state, attributes = layer._state(x), layer.__dict__
    shape = attributes.get("normalized_shape")
    counts = layer._counts()
    start = [
        type(layer),
        layer._keep_dtype,
        layer._recipe,
        layer._key(),
        layer.training,
        counts,
        _local.is_distributed(),
        torch._C._is_any_autocast_enabled() and _autocast(x),
        tuple(shape) if type(shape) is list else shape,
        *layer._fields(x).values(),
    ]
    key = _key(start, (x, *state))
    try:
        return _SHORTCUTS[key], state
    except KeyError:
        settings = layer._settings_of_one_launch(x)
    if len(_SHORTCUTS) >= _MOST_SHORTCUTS:
        _SHORTCUTS.clear()
    local = key is not None and settings is not None and _passes.is_local(settings.client)
    shortcut = _SHORTCUTS[key] = Shortcut(settings, counts) if local else None
    return shortcut, state


def _autocast(x: torch.Tensor) -> tuple[bool, torch.dtype] | None:
    if not (x.is_cuda or x.is_cpu):
        return None
    device = "cuda" if x.is_cuda else "cpu"
    return torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
