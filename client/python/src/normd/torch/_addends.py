"""Fuses a norm with the addition before it, by putting that addition off.

A part of a block that feeds a norm gives a Sum. A convolution leaves its bias in that, a time
embedding or a transformer's skip is added to it, and the norm then takes both terms in one call.
"""

import math
from typing import Any

import torch
from torch import nn

from ._check import is_sample
from ._layer import tensor_of
from ._lazy import Lazy, resolved
from ._operator.autograd import is_plain_eager
from ._operator.settings import DTYPE_NAMES, Settings

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)

# A GPU adds tensors below this size in less time than Python takes to put the addition off.
_LEAST_GPU_BYTES = 16 << 20


def fusion_pays(x: torch.Tensor, growth: float = 1) -> bool:
    """For a sum of `growth` times the size of x. A graph's replay runs no Python."""
    return (
        not x.is_cuda
        or x.nbytes * growth >= _LEAST_GPU_BYTES
        or torch.cuda.is_current_stream_capturing()
    )


def is_plain_tensor(value: Any) -> bool:
    return (
        type(value) is torch.Tensor
        and value.dtype in DTYPE_NAMES
        and value.layout == torch.strided
        and not (value.is_nested or value.is_neg())
    )


class Sum(Lazy):
    """It stands for x + addend, which has the type and shape of x, or for x alone."""

    def __init__(self, x: torch.Tensor, addend: torch.Tensor | None, whole: bool = False) -> None:
        """A `whole` addend has the shape of x. Any other has one value for each channel."""
        self.x, self.addend, self._whole = x, addend, whole

    @property
    def ndim(self) -> int:
        """diffusers asks for this between an addition and its norm."""
        return self.x.ndim

    def _compute(self) -> torch.Tensor:
        return self.x if self.addend is None else self.x + self.addend

    def suits(self, settings: Settings) -> bool:
        """Whether this norm takes the addend at less cost than an addition of its own."""
        if self.addend is None or self._value is not None:
            return False
        if self._whole:
            return settings.last_axes == 1
        return settings.kind in ("group", "instance") or (
            settings.kind == "batch" and self.addend.shape[0] == 1
        )

    def __add__(self, other: Any) -> Any:
        other, x = resolved(other), self.x
        if self._value is None and is_plain_tensor(other) and other.device == x.device:
            shape, own_shape = other.shape, x.shape
            if shape == own_shape:
                if self.addend is None and other.stride()[-1:] == x.stride()[-1:] == (1,):
                    # The sum has the wider type, as under autocast a skip does.
                    if other.dtype == x.dtype or other.itemsize < x.itemsize:
                        return Sum(x, other, whole=True)
                    if other.itemsize > x.itemsize:
                        return Sum(other, x, whole=True)
            elif (
                not self._whole
                and other.dtype == x.dtype
                and shape == own_shape[:2] + (1,) * (len(own_shape) - 2)
            ):
                return Sum(x, other if self.addend is None else other + self.addend)
        return self.resolve() + other

    __radd__ = __add__


def awaiting_addend(result: Any) -> Any:
    """Wraps a part's output, or the first of several."""
    if type(result) is tuple and result:
        return awaiting_addend(result[0]), *result[1:]
    fuses = is_plain_tensor(result) and is_plain_eager() and fusion_pays(result)
    return Sum(result, None) if fuses else result


def adds_bias_apart(module: nn.Module, x: torch.Tensor) -> bool:
    """cuDNN leaves the bias to a pass of its own. A block's check must take that way on the CPU."""
    return x.is_cuda or is_sample(module)


def convolve(module: Any, x: Any) -> Any:
    """Runs a convolution that has no hook, and leaves its bias to the norm where that pays."""
    bias = tensor_of(module, "bias")
    if bias is None or not (is_plain_tensor(x) and adds_bias_apart(module, x) and is_plain_eager()):
        return awaiting_addend(module(x))
    if not fusion_pays(x, module.out_channels / module.in_channels / math.prod(module.stride)):
        return module(x)
    weight = tensor_of(module, "weight")
    if (
        type(weight) is not nn.Parameter
        or type(bias) is not nn.Parameter
        or x.dim() != weight.dim()
    ):
        return module(x)
    y = module._conv_forward(x, weight, None)
    addend = bias if bias.dtype == y.dtype else bias.to(y.dtype)
    return Sum(y, addend.view(1, -1, *(1,) * (y.dim() - 2)))
