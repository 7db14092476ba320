"""GPU memory that is shared with a server on this host.

Tensors are copied through buffers of our own. PyTorch's may be freed at any time, which is
undefined for exported memory, and some of its allocators cannot export at all.
"""

import atexit
import contextlib
import ctypes
import functools
import secrets
import threading
import time
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from ..._client import Client
from ..._errors import Error

# A call that had started when its region was dropped may write to it for a little longer.
_GRACE_SECONDS = 10


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(function: str, *arguments: object) -> None:
    if code := getattr(_driver(), function)(*arguments):
        raise RuntimeError(f"{function} failed with CUDA error {code}")


class Buffer:
    def __init__(self, device: torch.device, size: int) -> None:
        self.name = f"torch-{secrets.token_hex(8)}"
        self._address = ctypes.c_uint64()
        handle = ctypes.create_string_buffer(64)
        with torch.cuda.device(device):
            # Makes the device's context current on this thread.
            torch.cuda.synchronize()
            _check("cuMemAlloc_v2", ctypes.byref(self._address), ctypes.c_size_t(size))
            _check("cuIpcGetMemHandle", handle, self._address)
        self.ipc_handle = handle.raw
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._address.value, False),
            "version": 2,
        }
        self.bytes = torch.as_tensor(self, device=device)

    def free(self) -> None:
        del self.bytes
        _check("cuMemFree_v2", self._address)


def _server_device(devices: Any, device: torch.device) -> str | None:
    """The server's name for a GPU, which it may number differently, or None if it lacks it."""
    uuid = str(torch.cuda.get_device_properties(device).uuid)
    return next((one.name for one in devices if one.uuid == uuid), None)


class Buffers:
    """One client's buffers on one GPU; a call has one to itself."""

    def __init__(self, client: Client, device: torch.device) -> None:
        self._client = weakref.proxy(client)
        self._device = device
        self._idle: list[Buffer] = []
        self._lock = threading.Lock()
        info = client.info()
        self._set_aside: dict[Buffer, float | None] = {}
        self._server_device = _server_device(info.devices, device)
        self.usable = "cuda_ipc" in info.features and self._server_device is not None
        atexit.register(self._release)

    def _release(self) -> None:
        # The server's mapping would keep the memory until the region expired.
        with contextlib.suppress(Error, ReferenceError, ValueError):
            for buffer in (*self._idle, *self._set_aside):
                self._client.unregister(buffer.name)

    def _unregister(self, buffer: Buffer) -> None:
        with contextlib.suppress(LookupError):
            self._client.unregister(buffer.name)

    def _free_set_aside(self) -> None:
        """Frees the buffers of failed calls, some time after the server has dropped them."""
        with self._lock:
            waiting, self._set_aside = self._set_aside, {}
        for buffer, dropped_at in waiting.items():
            if dropped_at is None:
                with contextlib.suppress(Error):
                    self._unregister(buffer)
                    dropped_at = time.monotonic()
            if dropped_at is not None and time.monotonic() - dropped_at > _GRACE_SECONDS:
                buffer.free()
            else:
                with self._lock:
                    self._set_aside[buffer] = dropped_at

    def _take(self, size: int) -> Buffer | None:
        self._free_set_aside()
        with self._lock:
            buffer = self._idle.pop() if self._idle else None
        if buffer and buffer.bytes.numel() >= size:
            return buffer
        if buffer:
            self._unregister(buffer)
            buffer.free()
        buffer = Buffer(self._device, max(2 << 20, 1 << (size - 1).bit_length()))
        try:
            self.register(buffer)
        except Error as error:
            buffer.free()
            if error.code != "INVALID_ARGUMENT":
                raise
            self.usable = False
            warnings.warn(
                f"normd: sending CUDA tensors over gRPC, because {error.message}", stacklevel=2
            )
            return None
        return buffer

    def register(self, buffer: Buffer) -> None:
        self._client.register_cuda(buffer.name, buffer.ipc_handle, self._server_device or "")

    @contextlib.contextmanager
    def borrow(self, size: int) -> Iterator[Buffer | None]:
        """None if the server cannot open this GPU's memory."""
        buffer = self._take(size) if self.usable else None
        try:
            yield buffer
        except BaseException as error:
            # Unless the call was refused, the server may yet write to it.
            if not isinstance(error, Error) or error.code in (
                "DEADLINE_EXCEEDED",
                "CANCELLED",
                "UNAVAILABLE",
            ):
                with self._lock:
                    self._set_aside |= {buffer: None} if buffer else {}
                buffer = None
            raise
        finally:
            if buffer:
                with self._lock:
                    self._idle.append(buffer)


_ALL: weakref.WeakKeyDictionary[Client, dict[torch.device, Buffers]] = weakref.WeakKeyDictionary()


def buffers_for(client: Client, device: torch.device) -> Buffers:
    known = _ALL.setdefault(client, {})
    if device not in known:
        known[device] = Buffers(client, device)
    return known[device]
