"""The norms in PyTorch's own operators.

Autograd can differentiate these any number of times, and they take any tensor that PyTorch does.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from ._settings import Settings, memory_format

OptionalTensor = torch.Tensor | None


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(dy, ctx.group), None


def _mean(x: torch.Tensor, axes: Sequence[int], group: dist.ProcessGroup | None) -> torch.Tensor:
    if group is None:
        return x.mean(tuple(axes), keepdim=True)
    count = x.new_full((), math.prod(x.shape[axis] for axis in axes))
    total: torch.Tensor = _SumOverRanks.apply(x.sum(tuple(axes), keepdim=True), group)
    ranks_count: torch.Tensor = _SumOverRanks.apply(count, group)
    return total / ranks_count


def activate(z: torch.Tensor, activation: str, alpha: float) -> torch.Tensor:
    if activation == "none":
        return z
    if activation == "leaky_relu":
        return F.leaky_relu(z, alpha)
    result: torch.Tensor = {"relu": F.relu, "silu": F.silu}[activation](z)
    return result


def _finish(settings: Settings, y: torch.Tensor, residual: OptionalTensor) -> torch.Tensor:
    z = y if residual is None else y + residual
    return activate(z, settings.activation, settings.alpha).to(settings.dtype)


def differentiable(
    settings: Settings,
    inputs: Sequence[OptionalTensor],
    statistics: Sequence[OptionalTensor],
    group: dist.ProcessGroup | None,
) -> torch.Tensor:
    """Gives y again. `statistics` are the saved pair, which counts only if it is frozen."""
    x, weight, bias, residual = inputs
    assert x is not None
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    spatial = (1,) * (x.dim() - 2)
    if settings.frozen:
        mean, inv_variance = (
            one.reshape(one.shape + spatial) for one in statistics if one is not None
        )
        y = (wide - mean) * inv_variance
    else:
        if settings.kind == "group":
            wide = wide.unflatten(1, (settings.groups, x.shape[1] // settings.groups))
        axes = settings.axes or [0] * (settings.kind == "batch") + list(range(2, wide.dim()))
        if settings.kind != "rms":
            wide = wide - _mean(wide, axes, group)
        y = wide * torch.rsqrt(_mean(wide.square(), axes, group) + settings.epsilon)
        y = y.reshape(x.shape)
    trailing = () if settings.axes else spatial
    if weight is not None:
        y = y * weight.reshape(weight.shape + trailing)
    if bias is not None:
        y = y + bias.reshape(bias.shape + trailing)
    return _finish(settings, y, residual)


def fallback(
    settings: Settings,
    inputs: Sequence[OptionalTensor],
    running_mean: OptionalTensor,
    running_var: OptionalTensor,
) -> torch.Tensor:
    """The whole forward pass, for a call that the kernels cannot take."""
    x, weight, bias, residual = inputs
    assert x is not None
    if settings.kind in ("batch", "instance"):
        function = F.batch_norm if settings.kind == "batch" else F.instance_norm
        uses_input = not settings.frozen
        y = function(
            x,
            running_mean,
            running_var,
            weight,
            bias,
            uses_input,
            settings.momentum,
            settings.epsilon,
        )
        return _finish(settings, y, residual)
    y = differentiable(settings, inputs, (), None)
    # Under vmap, PyTorch can make nothing but a contiguous tensor.
    return y.contiguous() if memory_format(settings, x) == torch.contiguous_format else y
