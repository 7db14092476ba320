"""Reads another library's array through DLPack, with no compiled code."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from ._kernels import CPU

CUDA = 2
VERSION = (1, 0)
_ON_GPU = (CUDA, 13)
_ON_HOST = (1, 3)
# DLPack's number for CUDA's default stream.
_DEFAULT_STREAM = 1
_READ_ONLY_OR_COPIED = 3
_FAMILIES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}


class _Tensor(ctypes.Structure):
    _fields_ = [
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    ]


class _Versioned(ctypes.Structure):
    _fields_ = [
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    ]


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Imported(NamedTuple):
    address: int
    device: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    #: They count elements. None is row-major.
    strides: tuple[int, ...] | None
    writable: bool
    #: This keeps the memory alive.
    capsule: Any


def is_on_gpu(array: Any) -> bool:
    return array.__dlpack_device__()[0] in _ON_GPU


def read(array: Any, name: str, stream: int) -> Imported:
    """A GPU array will be ready for work on `stream`."""
    options = {"stream": stream or _DEFAULT_STREAM} if is_on_gpu(array) else {}
    try:
        capsule = array.__dlpack__(max_version=VERSION, **options)
    except TypeError:
        # This is how the protocol finds a producer from before version 1.
        capsule = array.__dlpack__(**options)
    kind = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, kind)
    if kind == b"dltensor_versioned":
        managed = _Versioned.from_address(pointer)
        tensor, writable = managed.tensor, not managed.flags & _READ_ONLY_OR_COPIED
    else:
        # Such a capsule cannot say whether its array may be changed.
        tensor, writable = _Tensor.from_address(pointer), False
    if tensor.device_type not in _ON_GPU + _ON_HOST:
        raise TypeError(
            f"{name} is on DLPack's device type {tensor.device_type}; expected the CPU or CUDA"
        )
    if tensor.code not in _FAMILIES or tensor.lanes != 1 or tensor.bits < 8:
        raise TypeError(f"{name} has DLPack's type code {tensor.code}; expected floats or integers")
    family = _FAMILIES[tensor.code]
    return Imported(
        tensor.data + tensor.byte_offset,
        tensor.device if tensor.device_type in _ON_GPU else CPU,
        np.dtype(family if family == "bool" else f"{family}{tensor.bits}"),
        tuple(tensor.shape[: tensor.rank]),
        tuple(tensor.strides[: tensor.rank]) if tensor.strides else None,
        writable,
        capsule,
    )
