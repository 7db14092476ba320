"""How Local makes the arrays of each library, and finds its stream."""

import contextlib
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _dlpack
from ._arrays import View, is_cupy, is_tensor, span, view_of
from ._kernels import CPU, Layout, kernels
from ._tensors import Array


def _byte_strides(layout: Layout) -> tuple[int, ...] | None:
    """An empty array's strides may reach past a buffer of no bytes."""
    size = np.dtype(layout[0]).itemsize
    return tuple(stride * size for stride in layout[2]) if span(layout) else None


class DeviceArray:
    """An output on a GPU, for an x whose library we do not know. It offers only DLPack."""

    def __init__(self, layout: Layout, device: int) -> None:
        owner, address = kernels().allocate(device, span(layout))
        self.view = View(address, device, layout, owner)
        self.shape, self.dtype = layout[1], np.dtype(layout[0])

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """The call that made it has finished, so no stream has to wait."""
        view = self.view
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if copy is False or dl_device[0] != 1:
                raise BufferError(
                    f"the array is on cuda:{view.device}, and cannot go to {dl_device}"
                )
            options: Any = {"max_version": max_version, "copy": copy}
            return download(view).__dlpack__(**options)
        if copy:
            view = DeviceArray(view.layout, view.device).view
            kernels().copy(view.device, view.address, self.view.address, span(view.layout))
        return kernels().export(*view, max_version is not None and max_version[0] >= 1, bool(copy))

    def __dlpack_device__(self) -> tuple[int, int]:
        return _dlpack.CUDA, self.view.device


def download(view: View) -> Array:
    copy = Library(CPU).empty(view.layout)
    kernels().copy(view.device, copy.address, view.address, span(view.layout))
    array: Array = copy.owner
    return array


@dataclass(frozen=True)
class Library:
    """The library of a call's x. This one is NumPy, or any that offers only DLPack."""

    device: int

    def stream(self) -> int:
        return 0

    def tracks(self, array: Any) -> bool:
        """Whether the library keeps this GPU array's memory until its stream has used it."""
        return False

    def empty(self, layout: Layout) -> View:
        """The view's owner is the new array."""
        if self.device != CPU:
            made = DeviceArray(layout, self.device)
            return made.view._replace(owner=made)
        memory = np.empty(span(layout), np.uint8)
        array = np.ndarray(layout[1], layout[0], memory, strides=_byte_strides(layout))
        return View(array.ctypes.data, CPU, layout, array)

    def upload(self, array: Array) -> Any:
        """Copies a row-major array to the GPU."""
        source = view_of(array)
        copy = self.empty(source.layout)
        kernels().copy(self.device, copy.address, source.address, array.nbytes)
        return copy.owner

    def dense_int64(self, array: Any) -> Any:
        """Converts a GPU array that the library tracks, with no wait."""
        raise NotImplementedError

    def present(self, array: Any, x: Any) -> Any:
        """Gives a new output the form that x has."""
        if isinstance(x, np.ndarray) or not hasattr(x, "__array_namespace__"):
            return array
        # NumPy cannot pass bfloat16 on, and then its own array has to do.
        with contextlib.suppress(BufferError):
            theirs = x.__array_namespace__().from_dlpack(array)
            # JAX would round float64 to float32.
            if getattr(theirs.dtype, "itemsize", 8) >= array.dtype.itemsize:
                return theirs
        return array


class _PyTorch(Library):
    def _place(self) -> Any:
        return "cpu" if self.device == CPU else sys.modules["torch"].device("cuda", self.device)

    def stream(self) -> int:
        if self.device == CPU:
            return 0
        return int(sys.modules["torch"].cuda.current_stream(self.device).cuda_stream)

    def tracks(self, array: Any) -> bool:
        return is_tensor(array)

    def empty(self, layout: Layout) -> View:
        torch = sys.modules["torch"]
        dtype = getattr(torch, layout[0])
        tensor = torch.empty_strided(*layout[1:], dtype=dtype, device=self._place())
        return View(tensor.data_ptr(), self.device, layout, tensor)

    def upload(self, array: Array) -> Any:
        return sys.modules["torch"].as_tensor(array, device=self._place())

    def dense_int64(self, array: Any) -> Any:
        return array.long().contiguous()


class _CuPy(Library):
    def stream(self) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(self.device).ptr)

    def tracks(self, array: Any) -> bool:
        return is_cupy(array)

    def empty(self, layout: Layout) -> View:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self.device):
            memory = cupy.cuda.alloc(span(layout))
            array = cupy.ndarray(layout[1], np.dtype(layout[0]), memory, _byte_strides(layout))
        return View(array.data.ptr, self.device, layout, array)

    def upload(self, array: Array) -> Any:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(self.device):
            return cupy.asarray(array)

    def dense_int64(self, array: Any) -> Any:
        with array.device:
            return array.astype(np.int64, order="C", copy=False)

    def present(self, array: Any, x: Any) -> Any:
        return array


def library_of(x: Any) -> Library:
    if is_tensor(x):
        return _PyTorch(x.get_device() if x.is_cuda else CPU)
    if is_cupy(x):
        return _CuPy(x.device.id)
    on_gpu = hasattr(x, "__dlpack_device__") and _dlpack.is_on_gpu(x)
    return Library(x.__dlpack_device__()[1] if on_gpu else CPU)
