"""The client for asyncio. Cancelling a task cancels its call, except on a stream."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from typing import Any

from ._calls import Call, Result
from ._client import Client
from ._connection import Tls
from ._operations import RemoteOperations
from ._shared import SharedMemory
from ._stream import Stream
from ._tensors import Array, Handle

AsyncOperations = RemoteOperations[Coroutine[Any, Any, Array], Coroutine[Any, Any, Result]]


class AsyncStream(AsyncOperations):
    """As Stream, with coroutines."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._places = stream._places
        # So that the blocking stream always has room.
        self._room = asyncio.Semaphore(stream.capacity)

    async def _run(self, call: Call, pick: Callable[[Result], object]) -> Any:
        await self._room.acquire()
        try:
            answer = asyncio.wrap_future(self._stream._run(call, pick))
        except BaseException:
            self._room.release()
            raise
        answer.add_done_callback(lambda _: self._room.release())
        return await asyncio.shield(answer)


class AsyncClient(AsyncOperations):
    """As Client, with coroutines."""

    def __init__(
        self,
        address: str | Sequence[str] | None = None,
        *,
        tls: Tls | None = None,
        token: str | None = None,
        timeout: float | None = 120,
        retries: int = 5,
    ) -> None:
        self._client = Client(address, tls=tls, token=token, timeout=timeout, retries=retries)
        self._places = self._client._places

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.close()

    async def _run(self, call: Call, pick: Callable[[Result], object]) -> Any:
        response = await self._client._connection.call_async(
            call.method, call.request, call.stateful
        )
        return pick(call.finish(response))

    async def info(self) -> Any:
        return await asyncio.to_thread(self._client.info)

    async def upload(
        self, array: Array, *, ttl: float = 0, device: str = "", quant_scale: float = 0
    ) -> Handle:
        return await asyncio.to_thread(
            self._client.upload, array, ttl=ttl, device=device, quant_scale=quant_scale
        )

    async def download(self, handle: Handle) -> Array:
        return await asyncio.to_thread(self._client.download, handle)

    @contextlib.asynccontextmanager
    async def stream(self) -> AsyncIterator[AsyncStream]:
        stream = await asyncio.to_thread(self._client.stream)
        try:
            yield AsyncStream(stream)
        finally:
            await asyncio.to_thread(stream.close)

    @contextlib.asynccontextmanager
    async def shared_memory(
        self, size: int, prefix: str = "/dev/shm/normd-"
    ) -> AsyncIterator[SharedMemory]:
        region = await asyncio.to_thread(self._client.shared_memory, size, prefix)
        try:
            yield region
        finally:
            await asyncio.to_thread(region.close)
