import functools
import os
import secrets
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import grpc

from ._arrays import as_values, flatten, on_host
from ._calls import Call, Norm, Places, Result
from ._connection import Connection, Tls
from ._errors import from_grpc, make_error
from ._exchange import exchange, interruptible, retry, send_message
from ._operations import RemoteOperations
from ._proto import message_class
from ._shared import SharedMemory
from ._stream import Stream
from ._templates import Templates
from ._tensors import (
    Array,
    Handle,
    InRegion,
    copy_bytes,
    decode,
    new_data,
    to_handle,
)
from ._wire import parse, with_data

_CHUNK_BYTES = 2 << 20

#: A PyTorch operator takes only plain values, and so names its client by a key.
BY_KEY: "weakref.WeakValueDictionary[str, Client]" = weakref.WeakValueDictionary()


class Client(RemoteOperations[Array, Result]):
    """A blocking client. Thread-safe.

    `address` is HOST:PORT or unix:PATH, or a list; dns:///NAME:PORT stands for all of NAME's
    addresses. NORMD_SERVER and NORMD_TOKEN give the defaults. Calls take the servers in turn,
    and go round them up to `retries` more times while all are unavailable. Whatever makes or
    names a handle, a region or a sync group goes to the first server and is not retried.

    A call whose request or reply could pass 4 MiB travels in chunks. From 8 MiB of inputs, those
    take `connections` connections to one server. With 0, every call is one message.

    Behind a proxy or such a name, clients with the same `affinity` have their handles and sync
    groups on the same replica. `channel_options` are gRPC's channel arguments, and replace normd's
    own.
    """

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        tls: Tls | None = None,
        token: str | None = None,
        timeout: float | None = 120,
        retries: int = 5,
        connections: int = 4,
        affinity: str = "default",
        channel_options: Mapping[str, object] | None = None,
    ) -> None:
        if address is None:
            address = os.environ.get("NORMD_SERVER", "127.0.0.1:50051")
            if address == "local":
                raise ValueError(
                    "NORMD_SERVER is local, which names no server; use normd.default_client() or "
                    "normd.Local(), or give an address"
                )
        addresses = address.split(",") if isinstance(address, str) else address
        token = os.environ.get("NORMD_TOKEN") if token is None else token
        self._connection = Connection(
            addresses, tls, token, timeout, retries, connections, affinity, channel_options or {}
        )
        self._settings: dict[str, Any] = {
            "address": addresses,
            "tls": tls,
            "timeout": timeout,
            "retries": retries,
            "connections": connections,
            "affinity": affinity,
            "channel_options": channel_options,
        }
        self._key = f"{','.join(addresses)}#{secrets.token_hex(4)}"
        BY_KEY[self._key] = self
        self._shared: dict[str, SharedMemory] = {}
        self._places = Places(self._locate, lambda handle: self._ask("Delete", handle=handle))
        self._templates = Templates(self._places)

    def close(self) -> None:
        try:
            for region in list(self._shared.values()):
                region.close()
        finally:
            self._connection.close()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __deepcopy__(self, _memo: object) -> "Client":
        """So that a model that holds one can be copied."""
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """The token is left out, so an unpickled client takes NORMD_TOKEN."""
        return functools.partial(Client, **self._settings), ()

    def _call(
        self, method: str, norm: Norm, arguments: dict[str, Any], pick: Callable[[Result], object]
    ) -> Any:
        # Any array might lie in shared memory, and then only its place is sent.
        filled = None if self._shared else self._templates.fill(method, norm, arguments)
        if filled is None:
            return super()._call(method, norm, arguments, pick)
        attempts = self._connection.attempts(
            stateful=False, timeout=arguments.get("timeout"), request_id=arguments.get("request_id")
        )
        return pick(retry(attempts, lambda attempt: send_message(attempt, *filled)))

    def _run(self, call: Call, pick: Callable[[Result], object]) -> Any:
        return pick(exchange(self._connection, call))

    def _ask(self, method: str, **fields: object) -> Any:
        request = message_class(f"{method}Request")(**fields).SerializeToString()
        encoded = retry(
            self._connection.attempts(stateful=method != "GetServerInfo"),
            lambda attempt: attempt.start("unary_unary", method, request),
        )
        return message_class(f"{method}Response").FromString(encoded)

    def _locate(self, array: Array) -> InRegion | None:
        for region in list(self._shared.values()):
            if place := region.locate(array):
                return place
        return None

    def info(self) -> Any:
        """The API's GetServerInfoResponse."""
        return self._ask("GetServerInfo")

    def stream(self) -> Stream:
        return Stream(self._connection, self._places, self.info().limits)

    def upload(
        self,
        array: Array,
        *,
        ttl: float = 0,
        device: str = "",
        quant_scale: float = 0,
        timeout: float | None = None,
    ) -> Handle:
        """Keeps an array of any size on the server, until it goes unused for `ttl` seconds."""
        description, data = flatten(
            as_values(on_host(array, "the array"), "the array"), "the array"
        )
        request = message_class("UploadRequest")
        first = request(
            tensor=description | {"quant_scale": quant_scale},
            keep={"ttl_seconds": ttl, "device": device},
        )

        def chunks() -> Iterator[bytes]:
            yield first.SerializeToString()
            for start in range(0, len(data), _CHUNK_BYTES):
                yield b"".join(with_data(request(), {"tensor": data[start : start + _CHUNK_BYTES]}))

        attempt = self._connection.only_attempt(timeout)
        rpc = attempt.start("stream_unary", "Upload", chunks(), future=True)
        try:
            encoded = interruptible(rpc.result, rpc.cancel)
        except grpc.RpcError as error:
            raise from_grpc(error) from None
        return to_handle(parse("UploadResponse", encoded)[0].tensor, self._places.delete)

    def download(self, handle: Handle, *, timeout: float | None = None) -> Array:
        request = message_class("DownloadRequest")(handle=handle.id).SerializeToString()
        rpc = self._connection.only_attempt(timeout).start("unary_stream", "Download", request)
        return interruptible(functools.partial(self._gather, rpc), rpc.cancel)

    @staticmethod
    def _gather(chunks: Iterator[bytes]) -> Array:
        description, memory, received = None, memoryview(b""), 0
        try:
            for encoded in chunks:
                chunk, data = parse("DownloadResponse", encoded)
                if description is None:
                    description, memory = chunk.tensor, new_data(chunk.tensor)
                payload = data.get("tensor") or chunk.tensor.data
                copy_bytes(memory, received, payload)
                received += len(payload)
        except grpc.RpcError as error:
            raise from_grpc(error) from None
        if description is None or received != len(memory):
            raise make_error("DATA_LOSS", "the download ended early")
        return decode(description, memory)

    def shared_memory(self, size: int, prefix: str = "/dev/shm/normd-") -> SharedMemory:
        """`size` bytes to make arrays in. `prefix` is the server's --allow-shared-memory."""
        region = SharedMemory(
            size,
            prefix,
            lambda name, file: self._ask("RegisterRegion", name=name, shared_memory=file),
            self.unregister,
        )
        self._shared[region.name] = region
        return region

    def register_cuda(self, name: str, ipc_handle: bytes, device: str = "") -> None:
        """Makes a whole CUDA allocation a region, for InRegion. normd.torch does this by itself."""
        self._ask("RegisterRegion", name=name, cuda_ipc_handle=ipc_handle, device=device)

    def unregister(self, name: str) -> None:
        self._shared.pop(name, None)
        self._ask("UnregisterRegion", name=name)
