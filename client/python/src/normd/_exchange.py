"""Sends a call as one message or in chunks, and tries again while that may help."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import grpc

from ._calls import Call, Result
from ._chunked import Transfer
from ._connection import Attempt, Connection
from ._errors import Error, from_grpc, make_error
from ._targets import TURNS
from ._wire import parse

T = TypeVar("T")

# Many proxies keep gRPC's limit of 4 MiB on a message. This leaves room for the small fields.
MOST_MESSAGE_BYTES = (4 << 20) - (64 << 10)


def _note_failure(attempt: Attempt, error: Error | grpc.RpcError) -> Error:
    """Raises the error unless another try might not meet it."""
    failure = error if isinstance(error, Error) else from_grpc(error)
    # gRPC says CANCELLED of a call that meets a server as it stops, and the server says so of a
    # chunked call that has lost a connection.
    may_retry = failure.code in ("UNAVAILABLE", "CANCELLED")
    # A short deadline passes before the pings can show that a server has frozen.
    if may_retry or failure.code == "DEADLINE_EXCEEDED":
        attempt.server.failed = True
    if not may_retry:
        raise failure from None
    return failure


def retry(attempts: Iterator[Attempt], work: Callable[[Attempt], T]) -> T:
    for attempt in attempts:
        if attempt.pause:
            time.sleep(attempt.pause)
        try:
            return work(attempt)
        except (Error, grpc.RpcError) as error:
            failure = _note_failure(attempt, error)
    raise failure


def _is_large(connection: Connection, call: Call) -> bool:
    return (
        connection.connections > 0 and max(call.input_bytes, call.reply_bytes) > MOST_MESSAGE_BYTES
    )


def _one_message(call: Call) -> bytes:
    pieces = call.pieces()
    if (size := sum(map(len, pieces))) >= 1 << 31:
        raise make_error(
            "RESOURCE_EXHAUSTED",
            f"the request takes {size} bytes; one message holds under 2 GiB, and chunks are off",
        )
    return b"".join(pieces)


def send_message(attempt: Attempt, call: Call, request: bytes) -> Result:
    encoded = attempt.start("unary_unary", call.method, request)
    return call.finish(*parse(f"{call.method}Response", encoded))


def exchange(connection: Connection, call: Call) -> Result:
    def send(attempt: Attempt) -> Result:
        if not _is_large(connection, call):
            return send_message(attempt, call, _one_message(call))
        transfer = Transfer(call, attempt, connection.connections)
        return interruptible(transfer.run, transfer.cancel)

    with TURNS.take(call.targets):
        call.read_running_pair()
        return retry(connection.attempts(call.stateful, call.timeout, call.request_id), send)


async def exchange_async(connection: Connection, call: Call) -> Result:
    with TURNS.claim(call.targets) as earlier:
        for turn in earlier:
            await asyncio.wrap_future(turn)
        if call.stateful and connection.home and connection.home.is_stale():
            await asyncio.to_thread(connection.home.server)
        call.read_running_pair()
        for attempt in connection.attempts(call.stateful, call.timeout, call.request_id):
            await asyncio.sleep(attempt.pause)
            try:
                return await _send_async(connection, attempt, call)
            except (Error, grpc.RpcError) as error:
                failure = _note_failure(attempt, error)
    raise failure


async def _send_async(connection: Connection, attempt: Attempt, call: Call) -> Result:
    if _is_large(connection, call):
        transfer = Transfer(call, attempt, connection.connections)
        result: Result = await _awaited(_in_thread(transfer.run), transfer.cancel)
        return result
    rpc = attempt.start("unary_unary", call.method, _one_message(call), future=True)
    return call.finish(*parse(f"{call.method}Response", await _awaited(rpc, rpc.cancel)))


def interruptible(work: Callable[[], T], cancel: Callable[[], object]) -> T:
    """Ctrl-C inside gRPC's streams can leave their locks held, so another thread does the work."""
    if threading.current_thread() is not threading.main_thread():
        return work()
    running = []
    try:
        running.append(_in_thread(work))
        wait(running)
    except BaseException:
        cancel()
        wait(running)
        raise
    return running[0].result()


def _in_thread(work: Callable[[], T]) -> Future[T]:
    """The loop's own pool could be filled by ranks that wait for one which has no thread yet."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(work)
    pool.shutdown(wait=False)
    return future


async def _awaited(future: Any, cancel: Callable[[], object]) -> Any:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def wake(_future: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ended.set)

    future.add_done_callback(wake)
    try:
        await ended.wait()
    except asyncio.CancelledError:
        cancel()
        raise
    return future.result()
