"""How Local reads and makes the arrays of each library."""

import contextlib
import sys
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from ._kernels import CPU, Layout, kernels
from ._tensors import DTYPES, element_strides, type_number

_DTYPES = {dtype.name: dtype for dtype in DTYPES}
_LENGTH = np.dtype(np.int64)
_DLPACK_CUDA = 2
_DLPACK_ON_GPU = (_DLPACK_CUDA, 13)
# DLPack's number for CUDA's default stream.
_DEFAULT_STREAM = 1


@dataclass(frozen=True)
class View:
    address: int
    device: int
    layout: Layout
    #: This keeps the memory alive.
    owner: Any

    @property
    def end(self) -> int:
        return self.address + span(self.layout)


def span(layout: Layout) -> int:
    """The bytes from the first element to the end of the furthest."""
    dtype, shape, strides = layout
    last = sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    return 0 if 0 in shape else (last + 1) * _DTYPES.get(dtype, _LENGTH).itemsize


def _dense_lengths(lengths: Any) -> Layout:
    return _LENGTH.name, tuple(lengths.shape), (1,) * len(lengths.shape)


class Library(ABC):
    """The library of a call's x, which makes its outputs and names its stream."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def stream(self) -> int:
        return 0

    def view(self, array: Any, name: str) -> View:
        """This takes the arrays of any other library too."""
        if isinstance(array, np.ndarray) or not hasattr(array, "__dlpack__"):
            return _view_numpy(np.asarray(array), name)
        on_gpu = array.__dlpack_device__()[0] in _DLPACK_ON_GPU
        options = {"stream": self.stream() or _DEFAULT_STREAM} if on_gpu else {}
        capsule = array.__dlpack__(**options)
        address, device, layout = kernels().describe(capsule, name)
        return View(address, device, layout, capsule)

    def view_lengths(self, lengths: Any) -> View:
        """Puts them on the device of x if the library can, as dense int64."""
        if not isinstance(lengths, np.ndarray):
            return self.view(lengths, "lengths")
        return View(lengths.ctypes.data, CPU, _dense_lengths(lengths), lengths)

    @abstractmethod
    def empty(self, layout: Layout, device: int) -> Any: ...

    def finish(self, arrays: dict[str, Any], device: int) -> dict[str, Any]:
        """This comes after the call is enqueued, and gives the outputs their final form."""
        return arrays


def _view_numpy(array: Any, name: str) -> View:
    strides = element_strides(array)
    if strides is None or not (array.dtype.isnative and array.flags.aligned):
        return _view_numpy(np.array(array, array.dtype.newbyteorder("="), order="C"), name)
    type_number(array.dtype, name)
    return View(array.ctypes.data, CPU, (array.dtype.name, array.shape, strides), array)


def _byte_strides(layout: Layout) -> tuple[int, ...]:
    return tuple(stride * _DTYPES[layout[0]].itemsize for stride in layout[2])


class _NumPy(Library):
    def empty(self, layout: Layout, device: int) -> Any:
        # An empty array's strides may reach past a buffer of no bytes.
        strides = _byte_strides(layout) if span(layout) else None
        memory = np.empty(span(layout), np.uint8)
        return np.ndarray(layout[1], _DTYPES[layout[0]], memory, strides=strides)


class _PyTorch(Library):
    def stream(self) -> int:
        return (
            int(sys.modules["torch"].cuda.current_stream(self.x.device).cuda_stream)
            if self.x.is_cuda
            else 0
        )

    def view(self, array: Any, name: str) -> View:
        torch = sys.modules["torch"]
        if not torch.is_tensor(array):
            return super().view(array, name)
        if array.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, which Local does not record; use normd.torch, or "
                "detach it"
            )
        dtype = str(array.dtype).removeprefix("torch.")
        if dtype not in _DTYPES or not (array.is_cuda or array.is_cpu):
            raise TypeError(
                f"{name} is {dtype} on {array.device}; expected one of {', '.join(_DTYPES)}, on "
                "the CPU or a CUDA device"
            )
        array = array.resolve_neg()
        layout = (dtype, tuple(array.shape), array.stride())
        return View(array.data_ptr(), array.get_device(), layout, array)

    def view_lengths(self, lengths: Any) -> View:
        torch = sys.modules["torch"]
        lengths = torch.as_tensor(lengths, device=self.x.device)
        if lengths.is_floating_point() or lengths.dtype == torch.bool:
            raise TypeError(f"lengths is {lengths.dtype}; expected whole numbers")
        lengths = lengths.long().contiguous()
        return View(lengths.data_ptr(), lengths.get_device(), _dense_lengths(lengths), lengths)

    def empty(self, layout: Layout, device: int) -> Any:
        dtype = getattr(sys.modules["torch"], layout[0])
        return self.x.new_empty_strided(layout[1], layout[2], dtype=dtype)


class _CuPy(Library):
    def stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(self.x.device.id).ptr)

    def view(self, array: Any, name: str) -> View:
        if not isinstance(array, sys.modules["cupy"].ndarray):
            return super().view(array, name)
        strides = element_strides(array)
        if strides is None:
            return self.view(array.copy("C"), name)
        type_number(array.dtype, name)
        return View(
            array.data.ptr, array.device.id, (array.dtype.name, array.shape, strides), array
        )

    def view_lengths(self, lengths: Any) -> View:
        cupy = sys.modules["cupy"]
        with self.x.device:
            lengths = cupy.asarray(lengths)
            if lengths.dtype.kind not in "iu":
                raise TypeError(f"lengths is {lengths.dtype}; expected whole numbers")
            lengths = lengths.astype(_LENGTH, order="C", copy=False)
        return View(lengths.data.ptr, lengths.device.id, _dense_lengths(lengths), lengths)

    def empty(self, layout: Layout, device: int) -> Any:
        cupy = sys.modules["cupy"]
        with self.x.device:
            if not span(layout):
                return cupy.empty(layout[1], _DTYPES[layout[0]])
            memory = cupy.cuda.alloc(span(layout))
            return cupy.ndarray(layout[1], _DTYPES[layout[0]], memory, _byte_strides(layout))


class DeviceArray:
    """An output on a GPU, for an x whose library we do not know. It offers only DLPack."""

    def __init__(self, layout: Layout, device: int) -> None:
        self._owner, self._address = kernels().allocate(device, span(layout))
        self._layout, self._device = layout, device
        self.shape, self.dtype = layout[1], _DTYPES[layout[0]]

    def __dlpack__(self, **_options: object) -> Any:
        """The call that made it has finished, so no stream has to wait."""
        return kernels().export(self._owner, self._address, self._device, self._layout)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CUDA, self._device


class _AnyDlpack(_NumPy):
    def empty(self, layout: Layout, device: int) -> Any:
        return super().empty(layout, device) if device == CPU else DeviceArray(layout, device)

    def finish(self, arrays: dict[str, Any], device: int) -> dict[str, Any]:
        # Nothing tells the library that its arrays are still in use, so the call must end here.
        if device != CPU:
            kernels().wait(device)
        if not hasattr(self.x, "__array_namespace__"):
            return arrays
        for name, array in arrays.items():
            # NumPy cannot pass bfloat16 on, and then its own array has to do.
            with contextlib.suppress(BufferError):
                arrays[name] = self.x.__array_namespace__().from_dlpack(array)
        return arrays


def library_of(x: Any) -> Library:
    for module, kind, library in (("torch", "Tensor", _PyTorch), ("cupy", "ndarray", _CuPy)):
        if isinstance(x, getattr(sys.modules.get(module), kind, ())):
            return library(x)
    plain = isinstance(x, np.ndarray) or not hasattr(x, "__dlpack__")
    return _NumPy(x) if plain else _AnyDlpack(x)
