"""Arrays, handles and regions, to and from the API's Tensor."""

import asyncio
import math
import threading
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ._errors import NotFoundError
from ._wire import Data

Array = NDArray[Any]
Shape = tuple[int, ...]

# In the order of the API's DataType, which starts at 1.
DTYPES: list[np.dtype[Any]] = [
    np.dtype(t) for t in (np.float32, np.float16, ml_dtypes.bfloat16, np.float64, np.int8)
]


@dataclass(frozen=True)
class Handle:
    """A tensor that stays on the server. Leaving a `with` or `async with` deletes it."""

    id: str = field(repr=False)
    shape: Shape
    dtype: np.dtype[Any]
    _delete: Callable[[str], None] = field(repr=False, compare=False)
    _deleted: threading.Event = field(default_factory=threading.Event, repr=False, compare=False)

    def delete(self) -> None:
        """Warns if the server lacks the tensor, unless an earlier `delete` has freed it."""
        try:
            self._delete(self.id)
            self._deleted.set()
        except NotFoundError:
            if not self._deleted.is_set():
                warnings.warn(
                    "normd: a tensor was not deleted, because the server does not have it. It has "
                    "expired, or its server has restarted, or another replica still holds it",
                    RuntimeWarning,
                    stacklevel=2,
                )

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_error: object) -> None:
        self.delete()

    async def __aenter__(self) -> "Handle":
        return self

    async def __aexit__(self, *_error: object) -> None:
        await asyncio.to_thread(self.delete)


@dataclass(frozen=True)
class InRegion:
    """A tensor in a registered region. The offset is in bytes, and strides are in elements."""

    region: str
    offset: int
    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape = ()


Tensor = Array | Handle | InRegion


def type_number(dtype: np.dtype[Any], name: str) -> int:
    if dtype not in DTYPES:
        raise TypeError(f"{name} is {dtype}; expected one of {', '.join(map(str, DTYPES))}")
    return DTYPES.index(dtype) + 1


def element_strides(array: Array) -> Shape | None:
    """None if the API cannot describe them."""
    if any(stride < 0 or stride % array.itemsize for stride in array.strides):
        return None
    return tuple(stride // array.itemsize for stride in array.strides)


def in_memory_order(array: Array) -> Array:
    return array.transpose(np.argsort([-stride for stride in array.strides], kind="stable"))


def as_bytes(array: Array) -> memoryview:
    """A view of an array that is row-major."""
    return array.reshape(-1).view(np.uint8).data


def describe_place(tensor: Handle | InRegion, name: str) -> dict[str, Any]:
    if isinstance(tensor, Handle):
        return {"handle": tensor.id}
    return {
        "dtype": type_number(tensor.dtype, name),
        "shape": tensor.shape,
        "strides": tensor.strides,
        "region": {"name": tensor.region, "offset": tensor.offset},
    }


def new_data(description: Any) -> memoryview:
    """Memory for the data of a tensor so described."""
    elements = math.prod(description.shape)
    if elements and description.strides:
        steps = zip(description.shape, description.strides, strict=True)
        elements = 1 + sum((extent - 1) * stride for extent, stride in steps)
    return as_bytes(np.empty(elements, DTYPES[description.dtype - 1]))


def copy_bytes(target: memoryview, offset: int, data: Data) -> None:
    """Unlike a memoryview's own assignment, NumPy's lets other threads run."""
    np.frombuffer(target, np.uint8, len(data), offset)[:] = np.frombuffer(data, np.uint8)


def decode(description: Any, data: Data) -> Array:
    """A view of `data`, which is read-only if that is."""
    dtype = DTYPES[description.dtype - 1]
    # Slicing is the quickest way to read a repeated field.
    shape, strides = description.shape[:], description.strides[:]
    if not data:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, data, 0, [step * dtype.itemsize for step in strides] or None)


def to_handle(description: Any, delete: Callable[[str], None]) -> Handle:
    return Handle(
        description.handle, tuple(description.shape), DTYPES[description.dtype - 1], delete
    )
