"""Takes in the arrays of any library, for Client and Local alike.

One on the host becomes a plain NumPy array of the same memory, and one on a GPU becomes a View.
"""

import math
import sys
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from . import _dlpack
from ._kernels import CPU, Layout, device_name
from ._tensors import (
    Array,
    Handle,
    InRegion,
    Shape,
    Tensor,
    as_bytes,
    element_strides,
    in_memory_order,
    type_number,
)


class View(NamedTuple):
    """An array as the native module takes it."""

    address: int
    device: int
    layout: Layout
    #: This keeps the memory alive.
    owner: Any


class Borrowed(NamedTuple):
    memory: Array | View
    writable: bool
    #: Where the array's own memory would not do, this copy in its library has the values.
    copy: Any = None


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ()))


def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def span(layout: Layout) -> int:
    """The bytes from the first element to the end of the furthest."""
    dtype, shape, strides = layout
    last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (last + 1) * np.dtype(dtype).itemsize


def _at(address: int, device: int, layout: Layout, owner: Any) -> Array | View:
    if device != CPU:
        return View(address, device, layout, owner)
    dtype, shape, strides = np.dtype(layout[0]), *layout[1:]
    if 0 in shape:
        return np.empty(shape, dtype)
    # NumPy's interface has no name for bfloat16, so the elements pass through it as plain bytes.
    interface = {
        "version": 3,
        "data": (address, False),
        "typestr": f"|V{dtype.itemsize}",
        "shape": shape,
        "strides": tuple(stride * dtype.itemsize for stride in strides),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def _borrow_tensor(tensor: Any, name: str) -> Borrowed:
    torch = sys.modules["torch"]
    if (tensor.requires_grad and torch.is_grad_enabled()) or (
        torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None
    ):
        raise ValueError(
            f"{name} requires a gradient, which this call does not record; use normd.torch, or "
            "detach it"
        )
    dtype = str(tensor.dtype).removeprefix("torch.")
    if (
        dtype not in np.sctypeDict
        or not (tensor.is_cuda or tensor.is_cpu)
        or tensor.layout != torch.strided
        or tensor.is_nested
        or type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    ):
        raise TypeError(
            f"{name} is a {tensor.layout} {type(tensor).__name__} of {dtype} on {tensor.device}; "
            "expected a plain, dense tensor of numbers, on the CPU or a CUDA device"
        )
    # PyTorch keeps a tensor of zeros with no memory, and a negated one with its sign apart.
    zeros = tensor.numel() > 0 and tensor.data_ptr() == 0
    copy = tensor.detach().clone() if zeros or tensor.is_neg() else None
    held = tensor if copy is None else copy
    layout = (dtype, tuple(held.shape), held.stride())
    frozen = zeros or (tensor.is_inference() and not torch.is_inference_mode_enabled())
    return Borrowed(_at(held.data_ptr(), held.get_device(), layout, held), not frozen, copy)


def _borrow_cupy(array: Any) -> Borrowed:
    copy = array.copy("C") if element_strides(array) is None else None
    held = array if copy is None else copy
    layout = (held.dtype.name, held.shape, element_strides(held) or ())
    return Borrowed(View(held.data.ptr, held.device.id, layout, held), True, copy)


def borrow(value: Any, name: str, stream: int = 0) -> Borrowed:
    """`stream` is the one on which a GPU array is to be used."""
    if is_tensor(value):
        return _borrow_tensor(value, name)
    if is_cupy(value):
        return _borrow_cupy(value)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        found = _dlpack.read(value, name, stream)
        layout = (found.dtype.name, found.shape, found.strides or row_major(found.shape))
        # JAX's arrays are immutable, whatever their capsules say.
        writable = found.writable and not type(value).__module__.startswith("jax")
        return Borrowed(_at(found.address, found.device, layout, found.capsule), writable)
    value = np.asanyarray(value)
    if np.ma.is_masked(value):
        raise ValueError(
            f"{name} has masked values, which would count in the statistics; leave them out, or "
            "pass lengths if they are padding"
        )
    return Borrowed(np.asarray(value), value.flags.writeable)


def on_host(value: Any, name: str) -> Array:
    """An array that may be on a GPU comes through only if its library copies it by itself."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "__array__") and not (is_tensor(value) or is_cupy(value)):
        value = np.asanyarray(value)
    memory = borrow(value, name).memory
    if isinstance(memory, View):
        raise TypeError(f"{name} is on {device_name(memory.device)}; expected it on the CPU")
    return memory


def as_values(array: Array, name: str) -> Array:
    """Integers other than int8 become floats that hold them."""
    if array.dtype.kind in "iub" and array.dtype != np.int8:
        return array.astype(np.float32 if array.itemsize <= 2 else np.float64)
    type_number(array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), name)
    return array


def as_lengths(array: Array) -> Array:
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"lengths is {array.dtype}; expected whole numbers")
    if array.ndim != 1:
        raise ValueError(f"lengths has shape {array.shape}; expected one length for each sample")
    return array.astype(np.int64, order="C")


def as_shard(array: Array, name: str) -> Array:
    if array.ndim != 2 or array.shape[1] != 3:
        raise ValueError(
            f"{name} has an entry of shape {array.shape}; expected [statistics, 3] for each rank"
        )
    return array.astype(np.float64)


def is_dense(array: Array) -> bool:
    """Whether its elements fill their memory, in some order of its axes."""
    return bool(
        array.flags.c_contiguous
        or (element_strides(array) and in_memory_order(array).flags.c_contiguous)
    )


def is_packed(array: Array) -> bool:
    return bool(array.dtype.isnative and array.flags.aligned and is_dense(array))


def packed(array: Array) -> Array:
    """The array, or a copy if it is not dense, aligned and in this machine's byte order.

    The last bits of a result depend on the layout, so every path must make the same copies.
    """
    if is_packed(array):
        return array
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
    return array.astype(dtype, order="K" if is_dense(array) else "C")


def view_of(array: Array) -> View:
    """This is for a packed array."""
    strides = None if array.flags.c_contiguous else element_strides(array)
    layout = (array.dtype.name, array.shape, strides or row_major(array.shape))
    return View(array.ctypes.data, CPU, layout, array)


def flatten(array: Array, name: str) -> tuple[dict[str, Any], memoryview]:
    """An array's description for a server, and its bytes."""
    array = packed(array)
    description = {"dtype": type_number(array.dtype, name), "shape": array.shape}
    if array.flags.c_contiguous:
        return description, as_bytes(array)
    return description | {"strides": element_strides(array)}, as_bytes(in_memory_order(array))


def as_input(value: Any, name: str) -> Tensor:
    """What a client sends for one of a call's tensors."""
    return value if isinstance(value, Handle | InRegion) else as_values(on_host(value, name), name)
