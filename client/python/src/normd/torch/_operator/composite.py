"""The norms in PyTorch's own operators.

Autograd can differentiate these any number of times, and they take any tensor that PyTorch does.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from .ranks import group_of
from .settings import OptionalTensor, Settings, memory_format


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


class _Average:
    """Averages over the elements of each statistic. `real` marks those that are not padding."""

    def __init__(self, settings: Settings, x: torch.Tensor, real: OptionalTensor) -> None:
        self._settings, self._group = settings, group_of(settings) if settings.group else None
        self._real = None if real is None else self.grouped(real.expand_as(x))
        self._x = self.grouped(x)
        spatial = tuple(range(2, self._x.dim()))
        self._axes = settings.axes or (0,) * (settings.kind == "batch") + spatial
        self._count: OptionalTensor = None

    def count(self) -> torch.Tensor:
        """It is found once, because with ranks that takes an exchange."""
        if self._count is None:
            self._count = self._find_count()
        return self._count

    def _find_count(self) -> torch.Tensor:
        if self._real is not None:
            return self._sum(self._real.to(torch.int64))
        own = math.prod(self._x.shape[axis] for axis in self._axes)
        count = self._x.new_full((), own, dtype=torch.int64)
        return count if self._group is None else _SumOverRanks.apply(count, self._group)

    def grouped(self, x: torch.Tensor) -> torch.Tensor:
        groups = self._settings.groups
        return x.unflatten(1, (groups, x.shape[1] // groups)) if groups else x

    def _sum(self, x: torch.Tensor) -> torch.Tensor:
        total = x.sum(self._axes, keepdim=True)
        return total if self._group is None else _SumOverRanks.apply(total, self._group)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if self._real is None and self._group is None:
            return x.mean(self._axes, keepdim=True)
        return self._sum(_cleared(x, self._real)) / self.count().clamp(min=1)


def _cleared(x: torch.Tensor, real: OptionalTensor) -> torch.Tensor:
    return x if real is None else torch.where(real, x, 0)


def _sum_and_mask(inputs: Sequence[OptionalTensor]) -> tuple[torch.Tensor, OptionalTensor]:
    """Gives x + addend, and a mask of what is not padding."""
    x, _, _, _, addend, lengths = inputs
    assert x is not None
    total = x if addend is None else (x + addend).to(x.dtype)
    if lengths is None:
        return total, None
    trailing = (1,) * (x.dim() - 3)
    lengths = lengths.reshape(-1, 1, 1, *trailing)
    bad = (lengths < 0) | (lengths > x.shape[2])
    real = bad | (torch.arange(x.shape[2], device=x.device).reshape(-1, *trailing) < lengths)
    return _cleared(total, real) * torch.where(bad, torch.nan, 1).to(x.dtype), real


def activate(z: torch.Tensor, activation: str, alpha: float) -> torch.Tensor:
    if activation == "none":
        return z
    if activation == "leaky_relu":
        return F.leaky_relu(z, alpha)
    if activation == "gelu_tanh":
        return F.gelu(z, approximate="tanh")
    result: torch.Tensor = getattr(F, activation)(z)
    return result


def _finish(
    settings: Settings, y: torch.Tensor, residual: OptionalTensor, real: OptionalTensor = None
) -> torch.Tensor:
    z = _cleared(y if residual is None else y + residual, real)
    return _cleared(activate(z, settings.activation, settings.alpha), real).to(settings.dtype)


def _widened(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _scale(settings: Settings, weight: torch.Tensor) -> torch.Tensor:
    return _widened(weight) + settings.scale_offset if settings.scale_offset else weight


def differentiable(
    settings: Settings,
    inputs: Sequence[OptionalTensor],
    statistics: Sequence[OptionalTensor],
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives y and the sum again. `statistics` are the saved pair, which counts only if frozen."""
    weight, bias, residual = inputs[1:4]
    x, real = _sum_and_mask(inputs)
    wide = _widened(x)
    spatial = (1,) * (x.dim() - 2)
    if settings.frozen:
        mean, inv_variance = (
            one.reshape(one.shape + spatial) for one in statistics if one is not None
        )
        y = (wide - mean) * inv_variance
    else:
        average = _Average(settings, wide, real)
        wide = average.grouped(wide)
        if settings.kind != "rms":
            wide = wide - average(wide)
        y = (wide * torch.rsqrt(average(wide.square()) + settings.epsilon)).reshape(x.shape)
    trailing = () if settings.axes else spatial
    if weight is not None:
        y = y * _scale(settings, weight).reshape(weight.shape + trailing)
    if bias is not None:
        y = y + bias.reshape(bias.shape + trailing)
    return _finish(settings, y, residual, real), x


@torch.no_grad()
def _track(
    settings: Settings,
    inputs: Sequence[OptionalTensor],
    running: Sequence[torch.Tensor],
) -> None:
    x, real = _sum_and_mask(inputs)
    average = _Average(settings, x, real)
    mean = average(_widened(x))
    count = average.count().expand_as(mean)
    variance = average((x - mean).square()) * count / (count - 1).clamp(min=1)
    # A sample with no elements has 0 for both, and stays out of instance norm's average.
    samples = (count > 0).sum(0).flatten()
    for old, new in zip(running, (mean, variance), strict=True):
        moved = old + settings.momentum * (new.sum(0).flatten() / samples - old)
        old.copy_(torch.where(samples > 0, moved, old))


def fallback(
    settings: Settings,
    inputs: Sequence[OptionalTensor],
    running_mean: OptionalTensor,
    running_var: OptionalTensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The whole forward pass, for a call that the kernels cannot take."""
    _, weight, bias, residual, _, lengths = inputs
    per_sample = any(one is not None and one.dim() > 1 for one in (weight, bias))
    if (
        settings.kind in ("batch", "instance")
        and lengths is None
        and not (per_sample or settings.group)
    ):
        x, _ = _sum_and_mask(inputs)
        function = F.batch_norm if settings.kind == "batch" else F.instance_norm
        uses_input = not settings.frozen
        y = function(
            x,
            running_mean,
            running_var,
            None if weight is None else _scale(settings, weight).to(weight.dtype),
            bias,
            uses_input,
            settings.momentum,
            settings.epsilon,
        )
        return _finish(settings, y, residual), x
    statistics: Sequence[torch.Tensor] = ()
    if running_mean is not None and running_var is not None:
        if settings.frozen:
            statistics = running_mean, torch.rsqrt(_widened(running_var) + settings.epsilon)
        else:
            _track(settings, inputs, (running_mean, running_var))
    y, x = differentiable(settings, inputs, statistics)
    # Under vmap, PyTorch can make nothing but a contiguous tensor.
    return (y.contiguous() if memory_format(settings, x) == torch.contiguous_format else y), x
