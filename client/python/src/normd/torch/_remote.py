"""Makes a call with torch's tensors."""

from typing import Any

import numpy as np
import torch

from .._calls import Call, Norm, Result
from .._client import Client
from .._errors import NotFoundError
from .._tensors import DTYPES, Array, InRegion
from ._ipc import Buffer, Buffers, buffers_for

_DTYPES = dict(
    zip((torch.float32, torch.float16, torch.bfloat16, torch.float64), DTYPES, strict=False)
)
_ALIGNMENT = 256


def _to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(_DTYPES[torch.bfloat16])
    return tensor.numpy()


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
    client: Client,
    method: str,
    norm: Norm,
    arguments: dict[str, Any],
    full: list[str],
    buffers: Buffers,
    buffer: Buffer,
) -> dict[str, torch.Tensor]:
    x = arguments["x"]
    # Dense, and in the memory order of x.
    strides = torch.empty_like(x, device="meta").stride()
    arguments, views = {**arguments, "out": {}}, {}
    for index, name in enumerate(full):
        offset = index * _room(x)
        view = buffer.bytes[offset : offset + x.nbytes].view(x.dtype)
        view = view.as_strided(x.shape, strides)
        place = InRegion(buffer.name, offset, tuple(x.shape), _DTYPES[x.dtype], strides)
        if name in arguments:
            view.copy_(arguments[name].detach())
            arguments[name] = place
        else:
            views[name], arguments["out"][name] = view, place
    stream = torch.cuda.current_stream(x.device)
    stream.synchronize()
    try:
        outputs = _send(client, method, norm, x.device, arguments)
    except NotFoundError:
        # The region expired, or the server restarted.
        buffers.register(buffer)
        outputs = _send(client, method, norm, x.device, arguments)
    outputs |= {name: view.clone() for name, view in views.items()}
    # The buffer's next user may be on another stream.
    stream.synchronize()
    return outputs


def _room(x: torch.Tensor) -> int:
    return -(-x.nbytes // _ALIGNMENT) * _ALIGNMENT


def call(client: Client, method: str, norm: Norm, **arguments: Any) -> dict[str, torch.Tensor]:
    """The outputs, on the device of x. Tensors of its size go by CUDA IPC if they can."""
    x = arguments["x"]
    if x.dtype not in _DTYPES:
        raise TypeError(f"the input is {x.dtype}; expected a float type of 16 to 64 bits")
    if x.is_cuda and x.numel() > 0:
        full = [
            name
            for name in ("x", "dy", "y", "dx")
            if name in arguments or name in arguments.get("outputs", ())
        ]
        buffers = buffers_for(client, x.device)
        with buffers.borrow(len(full) * _room(x)) as buffer:
            if buffer:
                return _send_by_ipc(client, method, norm, arguments, full, buffers, buffer)
    return _send(client, method, norm, x.device, arguments)
