import contextlib
import math
import mmap
import os
import secrets
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import DTypeLike

from ._errors import NotFoundError
from ._tensors import Array, InRegion, element_strides


class SharedMemory:
    """A region that this process and a server on its host both see.

    Calls through the same client send its arrays, and views of them, by reference. Leave
    an array alone until its call has returned. After a time-out the server may still use it.
    """

    def __init__(
        self,
        size: int,
        prefix: str,
        register: Callable[[str, str], object],
        unregister: Callable[[str], None],
    ) -> None:
        self.name = f"python-{secrets.token_hex(8)}"
        self._unregister = unregister
        self._used = 0
        path = os.path.join(prefix, self.name) if os.path.isdir(prefix) else prefix + self.name
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o660)
        try:
            # For a server that runs as another user of the same group.
            os.fchmod(file, 0o660)
            # A full /dev/shm then fails here, not as a SIGBUS later.
            os.posix_fallocate(file, 0, size)
            self._bytes = np.frombuffer(mmap.mmap(file, size), np.uint8)
            register(self.name, os.path.basename(path))
        finally:
            # Both ends have it open, and now nothing is left behind if either is killed.
            os.unlink(path)
            os.close(file)

    def array(self, shape: Sequence[int], dtype: DTypeLike = np.float32) -> Array:
        """A new array of zeros, after the last one."""
        start = -(-self._used // 64) * 64
        end = start + math.prod(shape) * np.dtype(dtype).itemsize
        if end > self._bytes.size:
            raise ValueError(
                f"the array would end at byte {end}; the region has {self._bytes.size}"
            )
        self._used = end
        return self._bytes[start:end].view(dtype).reshape(shape)

    def locate(self, array: Array) -> InRegion | None:
        offset = array.ctypes.data - self._bytes.ctypes.data
        strides = element_strides(array)
        if (
            not 0 <= offset < self._bytes.size
            or strides is None
            or not (array.dtype.isnative and array.flags.aligned)
        ):
            return None
        return InRegion(self.name, offset, array.shape, array.dtype, strides)

    def close(self) -> None:
        """Its arrays stay valid, as ordinary ones."""
        with contextlib.suppress(NotFoundError):
            self._unregister(self.name)

    def __enter__(self) -> "SharedMemory":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()
