"""The client for asyncio. Cancelling a task cancels its call, except on a stream."""

import asyncio
import contextlib
from abc import abstractmethod
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping, Sequence
from typing import Any

from ._calls import Call, Result
from ._client import Client
from ._connection import Tls
from ._exchange import exchange_async
from ._operations import RemoteOperations
from ._shared import SharedMemory
from ._stream import Stream
from ._targets import TURNS
from ._tensors import Array, Handle


class AsyncOperations(RemoteOperations[Coroutine[Any, Any, Array], Coroutine[Any, Any, Result]]):
    def _run(self, call: Call, pick: Callable[[Result], object]) -> Any:
        call.copy_inputs()
        return self._send(call, pick)

    @abstractmethod
    async def _send(self, call: Call, pick: Callable[[Result], object]) -> Any: ...


class AsyncStream(AsyncOperations):
    """As Stream, with coroutines."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._places = stream._places
        # So that the blocking stream always has room.
        self._room = asyncio.Semaphore(stream.capacity)

    async def _send(self, call: Call, pick: Callable[[Result], object]) -> Any:
        with contextlib.ExitStack() as turn:
            for earlier in turn.enter_context(TURNS.claim(call.targets)):
                await asyncio.wrap_future(earlier)
            await self._room.acquire()
            try:
                answer = asyncio.wrap_future(self._stream._send(call, pick, turn))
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
        connections: int = 4,
        affinity: str = "default",
        channel_options: Mapping[str, object] | None = None,
    ) -> None:
        self._client = Client(
            address,
            tls=tls,
            token=token,
            timeout=timeout,
            retries=retries,
            connections=connections,
            affinity=affinity,
            channel_options=channel_options,
        )
        self._places = self._client._places

    async def close(self) -> None:
        await asyncio.to_thread(self._client.close)

    async def __aenter__(self) -> "AsyncClient":
        return self

    async def __aexit__(self, *_error: object) -> None:
        await self.close()

    async def _send(self, call: Call, pick: Callable[[Result], object]) -> Any:
        return pick(await exchange_async(self._client._connection, call))

    async def info(self) -> Any:
        return await asyncio.to_thread(self._client.info)

    async def upload(
        self,
        array: Array,
        *,
        ttl: float = 0,
        device: str = "",
        quant_scale: float = 0,
        timeout: float | None = None,
    ) -> Handle:
        return await asyncio.to_thread(
            self._client.upload,
            array,
            ttl=ttl,
            device=device,
            quant_scale=quant_scale,
            timeout=timeout,
        )

    async def download(self, handle: Handle, *, timeout: float | None = None) -> Array:
        return await asyncio.to_thread(self._client.download, handle, timeout=timeout)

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
