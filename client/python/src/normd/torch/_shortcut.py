"""Repeats an accelerated layer's call with no gradient, at little cost to the host.

A small norm takes the GPU less time than Python takes to decide how to run it. So the decision is
made once for everything that it depends on, and after that a call is one lookup and one launch.
"""

from typing import Any

import torch

from . import _local, _passes
from ._function import is_plain_eager

_MOST_PLANS = 4096

# None stands for a call that must take the long way.
_PLANS: dict[tuple[object, ...], _local.Plan | None] = {}


def _plan(layer: Any, x: torch.Tensor) -> _local.Plan | None:
    settings = layer._settings_without_effects(x)
    weight, bias, *running = state = layer._state(x)
    recorded = torch.is_grad_enabled() and any(
        one.requires_grad for one in state if one is not None
    )
    if settings is None or recorded or not _passes.is_local(settings.client):
        return None
    tensors = (x, weight, bias, None, *running, None)
    return _local.plan_for(
        "Forward", settings, settings.dtype, _passes.FORWARD_INPUTS, tensors, ("y",)
    )


def forward(layer: Any, x: torch.Tensor) -> torch.Tensor | None:
    """Gives y, or None if the call must take the long way."""
    if not (layer._accelerated and type(x) is torch.Tensor and is_plain_eager()):
        return None
    records = torch.is_grad_enabled()
    if (records and x.requires_grad) or (layer.training and layer._counts_batches):
        return None
    shape = layer.__dict__.get("normalized_shape")
    key = [
        type(layer),
        layer._keep_dtype,
        layer._recipe,
        layer._key(),
        records,
        _local.is_distributed(),
        torch._C._is_any_autocast_enabled()
        and (torch.is_autocast_enabled(x.device.type), torch.get_autocast_dtype(x.device.type)),
        tuple(shape) if type(shape) is list else shape,
        *layer._fields(x).values(),
    ]
    addresses = []
    try:
        for one in (x, *layer._state(x)):
            if one is None:
                key.append(None)
                continue
            key += (
                type(one),
                one.dtype,
                one.device,
                one.shape,
                one.stride(),
                one.is_neg(),
                one.requires_grad,
            )
            addresses.append(one.data_ptr())
    except RuntimeError:
        # A sparse or nested tensor has no strides or no address.
        return None
    known = tuple(key)
    plan = _PLANS.get(known, False)
    if plan is False:
        if len(_PLANS) >= _MOST_PLANS:
            _PLANS.clear()
        plan = _PLANS[known] = _plan(layer, x)
    return _local.launch(plan, x, addresses)["y"] if isinstance(plan, _local.Plan) else None
