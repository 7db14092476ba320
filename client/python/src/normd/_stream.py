import itertools
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import grpc

from ._calls import Call, Places, Result
from ._connection import Connection
from ._errors import Error, from_grpc, make_error
from ._operations import RemoteOperations
from ._proto import message_class
from ._tensors import Array

_CODES = {code.value[0]: code.name for code in grpc.StatusCode}
# Room for a call's id, time limit and framing.
_ENVELOPE_BYTES = 64
# A server that is running reports a late call itself, within this time.
_GRACE_SECONDS = 0.5


class Stream(RemoteOperations[Future[Array], Future[Result]]):
    """Many small calls on one RPC. Each gives a future, and none is retried. Thread-safe.

    A call waits while the server's limit are unanswered. Leaving a `with` waits for them all.
    """

    def __init__(self, connection: Connection, places: Places, limits: Any) -> None:
        self._places = places
        self._timeout = connection.timeout or 0
        self._most_bytes = limits.max_stream_message_bytes
        self.capacity: int = limits.max_stream_calls
        self._room = threading.Semaphore(self.capacity)
        self._ids = itertools.count()
        self._outbox: queue.SimpleQueue[tuple[dict[str, Any], int] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._waiting: dict[int, tuple[Call, Callable[[Result], object], Future[Any], float]] = {}
        self._ended: Error | None = None
        self._overdue = False
        responses = connection.open("stream_stream", "CallStream", self._messages(), None)
        self._receiver = threading.Thread(target=self._receive, args=[responses], daemon=True)
        self._receiver.start()
        self._closed_at: float | None = None
        if self._timeout:
            threading.Thread(target=self._watch, args=[responses], daemon=True).start()

    def close(self) -> None:
        self._end(make_error("FAILED_PRECONDITION", "the stream is closed"))
        self._closed_at = time.monotonic()
        self._receiver.join()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def _end(self, cause: Error) -> None:
        with self._lock:
            self._ended = self._ended or cause
            self._outbox.put(None)

    def _run(self, call: Call, pick: Callable[[Result], object]) -> Any:
        if call.method not in ("Forward", "Backward"):
            raise TypeError(f"a stream carries Forward and Backward, not {call.method}")
        size = call.request.ByteSize() + _ENVELOPE_BYTES
        if size > self._most_bytes:
            raise ValueError(
                f"the call has {size} bytes; a stream takes {self._most_bytes}, so send it alone"
            )
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._room.acquire()
        with self._lock:
            if self._ended:
                self._room.release()
                raise self._ended
            self._waiting[number := next(self._ids)] = (call, pick, future, time.monotonic())
            fields = {
                "id": number,
                call.method.lower(): call.request,
                "timeout_seconds": self._timeout,
            }
            self._outbox.put((fields, size))
        return future

    def _messages(self) -> Iterator[Any]:
        """Puts all the calls that are ready into each message."""
        request = message_class("CallStreamRequest")
        calls: list[dict[str, Any]] = []
        size = 0
        while item := self._outbox.get():
            if calls and size + item[1] > self._most_bytes:
                yield request(calls=calls)
                calls, size = [], 0
            calls.append(item[0])
            size += item[1]
            if self._outbox.empty():
                yield request(calls=calls)
                calls, size = [], 0
        if calls:
            yield request(calls=calls)

    def _watch(self, rpc: grpc.RpcContext) -> None:
        """Ends the stream if the server lets a time limit pass without a word."""
        while self._receiver.is_alive():
            with self._lock:
                since = next((entry[3] for entry in self._waiting.values()), self._closed_at)
            waited = 0 if since is None else time.monotonic() - since
            if waited > self._timeout + _GRACE_SECONDS:
                self._overdue = True
                rpc.cancel()
            self._receiver.join(_GRACE_SECONDS / 2)

    def _receive(self, responses: Iterator[Any]) -> None:
        cause = make_error("UNAVAILABLE", "the stream has ended")
        try:
            for response in responses:
                for result in response.results:
                    self._answer(result)
        except grpc.RpcError as error:
            late = make_error(
                "DEADLINE_EXCEEDED", "the server did not answer within the time limit"
            )
            cause = late if self._overdue else from_grpc(error)
        self._end(cause)
        with self._lock:
            unanswered, self._waiting = self._waiting, {}
        for _, _, future, _ in unanswered.values():
            self._room.release()
            future.set_exception(cause)

    def _answer(self, result: Any) -> None:
        with self._lock:
            call, pick, future, _ = self._waiting.pop(result.id)
        self._room.release()
        try:
            if result.code:
                raise make_error(
                    _CODES[result.code], result.message, result.retry_after_seconds or None
                )
            future.set_result(pick(call.finish(getattr(result, call.method.lower()))))
        except Exception as error:
            future.set_exception(error)
