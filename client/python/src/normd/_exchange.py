"""Sends a call as one message or in chunks, and tries again while that may help."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

import grpc

from ._calls import Call, Result
from ._chunked import Transfer
from ._connection import Attempt, Connection
from ._errors import Error, from_grpc, make_error
from ._wire import parse

T = TypeVar("T")

# With fewer bytes of input than this, one message is about as fast.
LEAST_CHUNKED_BYTES = 8 << 20


def _note_failure(error: Error | grpc.RpcError) -> Error:
    """Raises the error unless another try might not meet it."""
    failure = error if isinstance(error, Error) else from_grpc(error)
    # gRPC says CANCELLED of a call that meets a server as it stops, and the server says so of a
    # chunked call that has lost a connection.
    if failure.code not in ("UNAVAILABLE", "CANCELLED"):
        raise failure from None
    return failure


def retry(attempts: Iterator[Attempt], work: Callable[[Attempt], T]) -> T:
    for attempt in attempts:
        if attempt.pause:
            time.sleep(attempt.pause)
        try:
            return work(attempt)
        except (Error, grpc.RpcError) as error:
            failure = _note_failure(error)
    raise failure


def _is_large(connection: Connection, call: Call) -> bool:
    return connection.connections > 0 and sum(map(len, call.data.values())) >= LEAST_CHUNKED_BYTES


@contextlib.contextmanager
def _unless_the_server_lacks_it() -> Iterator[None]:
    try:
        yield
    except Error as error:
        if error.code != "UNIMPLEMENTED":
            raise


def _one_message(call: Call) -> bytes:
    pieces = call.pieces()
    if (size := sum(map(len, pieces))) >= 1 << 31:
        raise make_error(
            "RESOURCE_EXHAUSTED",
            f"the request takes {size} bytes; one message holds under 2 GiB, and chunks are off or "
            "the server lacks them",
        )
    return b"".join(pieces)


def send_message(attempt: Attempt, call: Call, request: bytes) -> Result:
    encoded = attempt.start("unary_unary", call.method, request)
    return call.finish(*parse(f"{call.method}Response", encoded))


def exchange(connection: Connection, call: Call) -> Result:
    def send(attempt: Attempt) -> Result:
        if _is_large(connection, call):
            with _unless_the_server_lacks_it():
                return Transfer(call, attempt, connection.connections).run()
        return send_message(attempt, call, _one_message(call))

    return retry(connection.attempts(call.stateful, call.timeout, call.request_id), send)


async def exchange_async(connection: Connection, call: Call) -> Result:
    for attempt in connection.attempts(call.stateful, call.timeout, call.request_id):
        await asyncio.sleep(attempt.pause)
        try:
            if _is_large(connection, call):
                with _unless_the_server_lacks_it():
                    transfer = Transfer(call, attempt, connection.connections)
                    result: Result = await _awaited(_in_thread(transfer.run), transfer.cancel)
                    return result
            rpc = attempt.start("unary_unary", call.method, _one_message(call), future=True)
            return call.finish(*parse(f"{call.method}Response", await _awaited(rpc, rpc.cancel)))
        except (Error, grpc.RpcError) as error:
            failure = _note_failure(error)
    raise failure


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
