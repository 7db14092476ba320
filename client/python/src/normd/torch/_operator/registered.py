"""torch.ops.normd.forward and backward, which stand for the kernels in a traced graph.

Both end with the fields of Settings. An output that a call does not have is an empty tensor.
"""

from typing import Any

import torch

from . import passes
from .settings import OptionalTensor, Settings, gradient_dtype, memory_format

_TYPES = {str: "str", float: "float", int: "int", bool: "bool", torch.dtype: "ScalarType"}
_SETTINGS = ", ".join(f"{_TYPES[kind]} {name}" for name, kind in Settings.__annotations__.items())
# Programs that normd 0.1 exported end at `sums`.
for _field, _default in {
    "bool contiguous": "False",
    "str group": '""',
    "bool from_y": "False",
}.items():
    _SETTINGS = _SETTINGS.replace(_field, f"{_field}={_default}")
_INPUTS = (
    "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? addend, Tensor? lengths"
)


def _or_empty(x: torch.Tensor, *tensors: OptionalTensor) -> tuple[torch.Tensor, ...]:
    return tuple(x.new_empty(0) if one is None else one for one in tensors)


def _wide(x: torch.Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _copies_to_update(settings: Settings, *running: OptionalTensor) -> list[OptionalTensor]:
    return [None if one is None or settings.frozen else one.clone() for one in running]


@torch.library.custom_op(
    "normd::forward",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor? running_mean, Tensor? running_var, {_SETTINGS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def forward_operator(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    """Gives y, the sum, the saved pair, and the new running mean and variance."""
    inputs, running, settings = (x, *rest[:5]), rest[5:7], Settings(*rest[7:])
    new = _copies_to_update(settings, *running)
    used = running if settings.frozen else new
    return _or_empty(x, *passes.forward(settings, inputs, used[0], used[1], saves=True), *new)


@forward_operator.register_fake
def forward_shapes(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    settings = Settings(*rest[7:])
    if settings.axes:
        reduced = [axis % x.dim() for axis in settings.axes]
        shape = [1 if axis in reduced else extent for axis, extent in enumerate(x.shape)]
    elif settings.kind == "batch":
        shape = [x.shape[1]]
    else:
        shape = [x.shape[0], settings.groups or x.shape[1]]
    layout = memory_format(settings, x)
    return _or_empty(
        x,
        torch.empty_like(x, dtype=settings.dtype, memory_format=layout),
        torch.empty_like(x, memory_format=layout) if settings.sums else None,
        None if settings.kind == "rms" else x.new_empty(shape, dtype=_wide(x)),
        x.new_empty(shape, dtype=_wide(x)),
        *_copies_to_update(settings, *rest[5:7]),
    )


@torch.library.custom_op(
    "normd::backward",
    mutates_args=(),
    schema=f"({_INPUTS}, Tensor? mean, Tensor inv_variance, Tensor dy, Tensor? dsum, "
    f"bool[] needed, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
def backward_operator(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    """Gives the gradients of the first five inputs. That of the addend is only for a small one."""
    tensors, needed, settings = (x, *rest[:9]), rest[9], Settings(*rest[10:])
    return _or_empty(x, *passes.backward(settings, tensors, needed))


@backward_operator.register_fake
def backward_shapes(x: torch.Tensor, *rest: Any) -> tuple[torch.Tensor, ...]:
    (weight, bias, residual, addend), needed = rest[:4], rest[9]
    dx, dresidual = (torch.empty_like(x, dtype=gradient_dtype(x, residual)) for _ in "xr")
    dweight, dbias, daddend = (
        None if one is None else x.new_empty(one.shape, dtype=_wide(x))
        for one in (weight, bias, addend)
    )
    gradients = zip((dx, dweight, dbias, dresidual, daddend), needed, strict=True)
    return _or_empty(x, *(gradient if one else None for gradient, one in gradients))
