"""Lets Inductor work y out again in the backward pass, where it would otherwise have to keep it."""

from typing import Any

import torch

from .._operator import composite
from .._operator.settings import Settings


class _WithHistoryOf(torch.autograd.Function):
    @staticmethod
    def forward(_ctx: Any, y: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        # Unlike empty_like, this leaves y with no user.
        empty = torch.empty_strided(y.shape, y.stride(), dtype=y.dtype, device=y.device)
        return empty.copy_(values)

    @staticmethod
    def backward(_ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        return dy, None


def recomputable(y: torch.Tensor, x: torch.Tensor, *rest: Any) -> Any:
    """Gives y from PyTorch's elementwise operators, with the gradient of normd's.

    Nothing then reads the operator's own y, so its kernels find only the statistics.
    """
    (weight, bias, addend, *statistics), settings = rest[:5], Settings(*rest[5:])
    with torch.no_grad():
        if settings.groups:
            depth = x.shape[1] // settings.groups
            statistics = [one.repeat_interleave(depth, 1) for one in statistics]
        if addend is not None:
            # The partitioner keeps what reads the addend after the operator, so that must be small.
            x = (x - addend.neg()).to(x.dtype)
        inputs = (x, weight, bias, None, None, None)
        values, _ = composite.differentiable(settings._replace(frozen=True), inputs, statistics)
    return _WithHistoryOf.apply(y, values)
