"""Makes a call with torch's tensors on the kernels in this process.

The native module reads the tensors, finds their plan, allocates and launches. The functions here
that plan run only for settings and layouts that it has not met.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from ..._kernels import CPU, kernels
from .settings import (
    DTYPE_NAMES,
    GRADIENTS,
    OptionalTensor,
    Settings,
    gradient_dtype,
    output_strides,
)

_LIKE_X = ("y", "sum", "dx", "dresidual")
_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}

#: A collective may be running on another stream, so no plan may then wait for the whole GPU.
is_distributed = dist.is_initialized if dist.is_available() else bool


def call(*arguments: Any) -> Any:
    """Loads the kernels, which a server's client does not need, and gives way to their `call`."""
    native = kernels()
    native.take_tensors_of(torch.Tensor)
    native.take_tensors_of(torch.nn.Parameter)
    globals()["call"] = native.call
    return native.call(*arguments)


def plan(
    method: str,
    settings: Settings,
    dtype: torch.dtype,
    names: Sequence[str | None],
    tensors: Sequence[Any],
    outputs: Sequence[str | None],
    strides: Sequence[int],
    updates: bool = False,
    note: object = None,
    device_is_current: bool = False,
) -> tuple[Any, ...]:
    """Gives what a planner gives to `call`, whose result has a place for each of `outputs`."""
    given = [
        (name, one) if name and one is not None else None
        for name, one in zip(names, tensors, strict=True)
    ]
    device = tensors[0].device
    for name, tensor in filter(None, given):
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; expected the input's device, {device}")
    made, layouts, workspace_bytes = kernels().plan(
        device.index if device.type == "cuda" else CPU,
        method,
        vars(settings.to_norm(dtype)),
        [one and (one[0], _layout(one[1])) for one in given],
        [*filter(None, outputs), *("running_mean", "running_variance") * updates],
        strides,
        0,
        updates,
        is_distributed() or settings.client != "local",
    )

    def source(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> Any:
        if device.type == "cuda" and (device_is_current or torch.cuda.device_count() == 1):
            allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
            return functools.partial(allocate, tuple(shape), tuple(strides), dtype)
        # Keyword arguments would take PyTorch as long to parse as the allocation takes.
        with torch._C._DisableTorchDispatch():
            like = torch.empty(0, dtype=dtype, device=device)
        return functools.partial(like.new_empty_strided, shape, strides)

    # The plan forgets the stride of an axis of extent 1, by which PyTorch tells layouts apart.
    sources = {
        name: source(_DTYPES[kind], shape, strides if name in _LIKE_X else own)
        for name, (kind, shape, own) in layouts
    }
    # PyTorch's allocator keeps freed memory to this stream, so the workspace may go at once.
    workspace = source(torch.uint8, (workspace_bytes,), (1,)) if workspace_bytes else None
    threads = torch.get_num_threads if device.type == "cpu" else None
    return made, (*(name and sources[name] for name in outputs), workspace), threads, note


def _layout(tensor: torch.Tensor) -> tuple[object, ...]:
    return str(tensor.dtype).removeprefix("torch."), tensor.shape, tensor.stride()


def _plan_any(key: tuple[Any, ...], *tensors: Any) -> tuple[Any, ...]:
    method, settings, dtype, names, outputs, updates, _ = key
    strides = output_strides(settings, tensors[0], method == "Backward")
    return plan(method, settings, dtype, names, tensors, outputs, strides, updates)


def run(
    method: str,
    settings: Settings,
    dtype: torch.dtype,
    names: tuple[str, ...],
    tensors: Sequence[OptionalTensor],
    outputs: tuple[str, ...],
    updates: bool = False,
) -> dict[str, torch.Tensor]:
    """As `_call` in passes.py."""
    key = (method, settings.without_momentum(), dtype, names, outputs, updates, is_distributed())
    results = call(_plan_any, key, settings.momentum, *tensors)
    if results is None:
        raise ValueError("normd's operator takes only plain tensors whose elements are aligned")
    return dict(zip(outputs, results[1:], strict=False))


def plan_backward(key: tuple[Any, ...], *tensors: Any) -> tuple[Any, ...] | None:
    """For a call on the `backward_inputs`, whose result has a place for each of the GRADIENTS."""
    settings, needed, _ = key
    x, residual = tensors[0], tensors[3]
    if not (x.is_cuda or x.is_cpu):
        return None
    outputs = [name if one else None for name, one in zip(GRADIENTS, needed, strict=True)]
    strides, dtype = output_strides(settings, x, True), gradient_dtype(x, residual)
    return plan("Backward", settings, dtype, settings.backward_inputs, tensors, outputs, strides)
