"""Makes a call with torch's tensors on the kernels in this process.

A model makes hundreds of these calls in a step, so whatever follows from the shapes is cached.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ..._kernels import CPU, kernels
from .settings import DTYPE_NAMES, Settings, output_strides

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_HAS_DISTRIBUTED = dist.is_available()

# A tensor's type, device, shape and strides.
_Signature = tuple[torch.dtype, torch.device, torch.Size, tuple[int, ...]] | None


class Plan(NamedTuple):
    run: Any
    device: int
    workspace_bytes: int
    #: The name, shape, strides and type of each output.
    outputs: list[tuple[str, tuple[int, ...], tuple[int, ...], torch.dtype]]


@functools.lru_cache(4096)
def _plan(
    method: str,
    settings: Settings,
    dtype: torch.dtype,
    names: tuple[str, ...],
    outputs: tuple[str, ...],
    updates: bool,
    distributed: bool,
    *signatures: _Signature,
) -> Plan:
    given = {name: one for name, one in zip(names, signatures, strict=True) if one}
    _, device, shape, strides = given["x"]
    for name, (own_dtype, own_device, _, _) in given.items():
        if own_device != device:
            raise ValueError(f"{name} is on {own_device}; expected the input's device, {device}")
        if own_dtype not in DTYPE_NAMES and name != "lengths":
            raise TypeError(f"{name} is {own_dtype}; expected a float type of 16 to 64 bits")
    x = torch.empty_strided(shape, strides, device="meta")
    index = CPU if device.type == "cpu" else device.index
    plan, made, workspace_bytes, _ = kernels().plan(
        index,
        method,
        vars(settings.to_norm(dtype)),
        [(name, (str(one[0]).removeprefix("torch."), *one[2:])) for name, one in given.items()],
        outputs + ("running_mean", "running_variance") * updates,
        output_strides(settings, x, method == "Backward"),
        0,
        updates,
        distributed or settings.client != "local",
    )
    return Plan(
        functools.partial(kernels().run, plan),
        index,
        workspace_bytes,
        [(name, shape, strides, _DTYPES[dtype]) for name, (dtype, shape, strides) in made],
    )


def is_distributed() -> bool:
    return _HAS_DISTRIBUTED and dist.is_initialized()


def plan_for(
    method: str,
    settings: Settings,
    dtype: torch.dtype,
    names: tuple[str, ...],
    tensors: Sequence[torch.Tensor | None],
    outputs: tuple[str, ...],
    updates: bool = False,
) -> Plan:
    signatures = [
        None if one is None else (one.dtype, one.device, one.shape, one.stride()) for one in tensors
    ]
    return _plan(method, settings, dtype, names, outputs, updates, is_distributed(), *signatures)


def launch(plan: Plan, inputs: Sequence[Any]) -> dict[str, torch.Tensor]:
    """The first of the inputs is x, and any other may be None."""
    run, device, workspace_bytes, outputs = plan
    x, addresses = inputs[0], [one.data_ptr() for one in inputs if one is not None]
    results = {}
    for name, shape, strides, dtype in outputs:
        results[name] = output = x.new_empty_strided(shape, strides, dtype=dtype)
        addresses.append(output.data_ptr())
    # PyTorch's allocator keeps freed memory to this stream, so the workspace may go at once.
    workspace = x.new_empty(workspace_bytes, dtype=torch.uint8) if workspace_bytes else None
    start = 0 if workspace is None else workspace.data_ptr()
    if device == CPU:
        run(0, torch.get_num_threads(), start, *addresses)
    else:
        run(torch._C._cuda_getCurrentRawStream(device), 1, start, *addresses)
    return results


def call(
    method: str,
    settings: Settings,
    dtype: torch.dtype,
    names: tuple[str, ...],
    tensors: Sequence[Any],
    outputs: tuple[str, ...],
    updates: bool = False,
) -> dict[str, torch.Tensor]:
    """As `_call` in passes.py."""
    return launch(plan_for(method, settings, dtype, names, tensors, outputs, updates), tensors)
