"""Makes a call with torch's tensors on a server."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..._arrays import on_host
from ..._calls import Call, Norm, Result
from ..._client import BY_KEY, Client
from ..._errors import NotFoundError
from ..._targets import FULL_OUTPUTS
from ..._tensors import DTYPES, Array, InRegion
from .._operator.settings import Settings, output_strides
from .ipc import Buffer, Buffers, buffers_for

_DTYPES = dict(
    zip((torch.float32, torch.float16, torch.bfloat16, torch.float64), DTYPES, strict=False)
)
_FULL_INPUTS = ("x", "dy", "residual", "saved_y", "addend", "dsum")
_ALIGNMENT = 256


def _to_numpy(tensor: torch.Tensor) -> Array:
    return on_host(tensor.detach().cpu(), "a tensor")


def _to_torch(array: Array, device: torch.device) -> torch.Tensor:
    if array.dtype == _DTYPES[torch.bfloat16]:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(device)
    return torch.from_numpy(array).to(device)


def _send(
    client: Client, method: str, norm: Norm, device: torch.device, arguments: dict[str, Any]
) -> dict[str, torch.Tensor]:
    arguments = {
        name: _to_numpy(value) if torch.is_tensor(value) else value
        for name, value in arguments.items()
    }
    result: Result = client._run(
        Call(method, norm, arguments, client._places), lambda result: result
    )
    return {name: _to_torch(array, device) for name, array in result.arrays.items()}


def _send_by_ipc(
    send: Callable[[dict[str, Any]], dict[str, torch.Tensor]],
    arguments: dict[str, Any],
    full: dict[str, torch.Tensor],
    buffers: Buffers,
    buffer: Buffer,
) -> dict[str, torch.Tensor]:
    """`full` has a meta tensor for each input and output that goes through the buffer."""
    stream = torch.cuda.current_stream(arguments["x"].device)
    arguments, views, offset = {**arguments, "out": {}}, {}, 0
    for name, like in full.items():
        view = buffer.bytes[offset : offset + like.nbytes].view(like.dtype)
        view = view.as_strided(like.shape, like.stride())
        place = InRegion(buffer.name, offset, tuple(like.shape), _DTYPES[like.dtype], like.stride())
        offset += _room(like)
        if name in arguments:
            view.copy_(arguments[name].detach())
            arguments[name] = place
        else:
            views[name], arguments["out"][name] = view, place
    stream.synchronize()
    try:
        outputs = send(arguments)
    except NotFoundError:
        # The region expired, or the server restarted.
        buffers.register(buffer)
        outputs = send(arguments)
    outputs |= {name: view.clone() for name, view in views.items()}
    # The buffer's next user may be on another stream.
    stream.synchronize()
    return outputs


def _room(tensor: torch.Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT


def _exchange(
    client: Client, method: str, norm: Norm, arguments: dict[str, Any], like_output: torch.Tensor
) -> dict[str, torch.Tensor]:
    """Tensors of the size of x go by CUDA IPC if they can."""
    x = arguments["x"]
    send = functools.partial(_send, client, method, norm, x.device)
    if x.is_cuda and x.numel() > 0:
        full = {
            name: torch.empty_like(arguments[name], device="meta")
            for name in _FULL_INPUTS
            if name in arguments
        }
        full |= {
            name: like_output.to(x.dtype) if name == "sum" else like_output
            for name in FULL_OUTPUTS
            if name in arguments.get("outputs", ())
        }
        buffers = buffers_for(client, x.device)
        with buffers.borrow(sum(map(_room, full.values()))) as buffer:
            if buffer:
                return _send_by_ipc(send, arguments, full, buffers, buffer)
    return send(arguments)


def run(
    method: str,
    settings: Settings,
    dtype: torch.dtype,
    names: tuple[str, ...],
    tensors: Sequence[torch.Tensor | None],
    outputs: tuple[str, ...],
    updates: bool = False,
) -> dict[str, torch.Tensor]:
    """As `_call` in passes.py."""
    client = BY_KEY.get(settings.client)
    if client is None:
        raise LookupError(
            f"this graph was traced with a client of {settings.client.rpartition('#')[0]} that no "
            "longer exists; trace it again, with the default client if it is to be saved"
        )
    given = {name: one for name, one in zip(names, tensors, strict=True) if one is not None}
    x = given["x"]
    strides = output_strides(settings, x, method == "Backward")
    like_output = torch.empty_strided(x.shape, strides, dtype=dtype, device="meta")
    arguments: dict[str, Any] = dict(given)
    for name in given.keys() & {"moments", "gradient_sums"}:
        arguments[name] = [_to_numpy(given[name])]
    running = ("running_mean", "running_variance") * updates
    if outputs != ("shard",):
        arguments |= {"outputs": outputs + running, "output_strides": strides}
    results = _exchange(client, method, settings.to_norm(dtype), arguments, like_output)
    if outputs == ("shard",):
        return {"shard": results.popitem()[1]}
    for name in running:
        given[name].detach().copy_(results.pop(name))
    return results
