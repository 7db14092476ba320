"""Learns what PyTorch's own code gives for a call, by running it on a few elements.

The type and strides of a norm's output differ by device, version, library and autocast.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch


class Outcome(NamedTuple):
    #: The type and strides of y, and then of x + addend.
    layouts: list[tuple[torch.dtype, tuple[int, ...]]]
    #: Whether backward keeps the norm's input. If not, the caller may overwrite that.
    keeps_input: bool


def restride(like: torch.Tensor, shape: Sequence[int]) -> tuple[int, ...]:
    """Dense strides for `shape`, with its axes in the same order as those of `like`."""
    strides, step = [0] * like.dim(), 1
    for axis in sorted(range(like.dim()), key=lambda one: (like.stride(one), like.shape[one])):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def same_places(shape: Sequence[int], strides: Sequence[int], others: Sequence[int]) -> bool:
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, others, strict=True))


def _shrunk(tensor: torch.Tensor, whole_axes: Collection[int]) -> torch.Tensor:
    part = tensor.detach()[
        tuple(slice(None if axis in whole_axes else 2) for axis in range(tensor.dim()))
    ]
    if same_places(tensor.shape, tensor.stride(), restride(tensor, tensor.shape)):
        return part.new_empty_strided(part.shape, restride(tensor, part.shape)).fill_(1)
    return part


def probe(
    norm: Callable[[Any], Any],
    finish: Callable[[Any, Any], Any],
    tensors: Sequence[Any],
    whole_axes: Collection[int],
    records: bool,
) -> Outcome | None:
    """Runs finish(norm(x + addend), residual) for those three tensors. None is a failure."""
    kept = []

    def keep(tensor: torch.Tensor) -> Any:
        kept.append(tensor.untyped_storage())

    x, addend, residual = (None if one is None else _shrunk(one, whole_axes) for one in tensors)
    assert x is not None
    total = (x if addend is None else x + addend).requires_grad_(records)
    try:
        with (
            torch.set_grad_enabled(records),
            torch.autograd.graph.saved_tensors_hooks(keep, lambda packed: packed),
        ):
            y = finish(norm(total), residual)
    except Exception:
        return None
    if not (torch.is_tensor(y) and y.shape == total.shape == x.shape):
        return None
    layouts = [(one.dtype, restride(one, tensors[0].shape)) for one in (y, total)]
    return Outcome(layouts, total.untyped_storage().data_ptr() in [one.data_ptr() for one in kept])
