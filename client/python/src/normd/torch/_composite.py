"""The norms in PyTorch's own operators, which autograd can differentiate any number of times."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._calls import Norm

Statistics = tuple[torch.Tensor, torch.Tensor]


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


def normalize(
    norm: Norm,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    bias: torch.Tensor | None,
    frozen: Statistics | None = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """`frozen` is a mean and an inverse variance to use as constants. The layout is N, C, ..."""
    assert norm.epsilon is not None
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    spatial = (1,) * (x.dim() - 2)
    if frozen:
        mean, inv_variance = (one.reshape(one.shape + spatial) for one in frozen)
        y = (wide - mean) * inv_variance
    else:
        if norm.kind == "group":
            assert norm.groups is not None
            wide = wide.unflatten(1, (norm.groups, x.shape[1] // norm.groups))
        axes = norm.axes or [0] * (norm.kind == "batch") + list(range(2, wide.dim()))
        if norm.kind != "rms":
            wide = wide - _mean(wide, axes, group)
        y = (wide * torch.rsqrt(_mean(wide.square(), axes, group) + norm.epsilon)).reshape(x.shape)
    trailing = () if norm.axes else spatial
    if weight is not None:
        y = y * weight.reshape(weight.shape + trailing)
    if bias is not None:
        y = y + bias.reshape(bias.shape + trailing)
    return y.to(x.dtype)
