import contextlib
import itertools
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import grpc

from ._calls import Call, Places, Result
from ._connection import Connection, check_timeout
from ._errors import Error, from_grpc, make_error
from ._operations import RemoteOperations
from ._proto import field_numbers, message_class
from ._targets import TURNS
from ._tensors import Array
from ._wire import field_header

_CODES = {code.value[0]: code.name for code in grpc.StatusCode}
_CALLS = field_numbers("CallStreamRequest")["calls"]
# A server that is running reports a late call itself, within this time.
_GRACE_SECONDS = 0.5


def _encode(call: Call, number: int, timeout: float) -> bytes:
    """The call as one entry of a CallStreamRequest."""
    request = call.pieces()
    seconds = 0 if timeout == math.inf else timeout
    head = message_class("StreamCall")(id=number, timeout_seconds=seconds).SerializeToString()
    size = sum(map(len, request))
    head += field_header(field_numbers("StreamCall")[call.method.lower()], size)
    return b"".join((field_header(_CALLS, len(head) + size), head, *request))


class Stream(RemoteOperations[Future[Array], Future[Result]]):
    """Many small calls on one RPC. Each gives a future, and none is retried. Thread-safe.

    A call waits while the server's limit are unanswered. Leaving a `with` waits for them all.
    """

    def __init__(self, connection: Connection, places: Places, limits: Any) -> None:
        self._places = places
        self._timeout = connection.timeout or math.inf
        self._most_bytes = limits.max_stream_message_bytes
        self.capacity: int = limits.max_stream_calls
        self._room = threading.Semaphore(self.capacity)
        self._ids = itertools.count()
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        # Each entry ends with the time by which its answer is due.
        self._waiting: dict[int, tuple[Call, Callable[[Result], object], Future[Any], float]] = {}
        self._ended: Error | None = None
        self._overdue = False
        attempt = connection.only_attempt(math.inf)
        responses = attempt.start("stream_stream", "CallStream", self._messages())
        self._receiver = threading.Thread(target=self._receive, args=[responses], daemon=True)
        self._receiver.start()
        self._end_due = math.inf
        threading.Thread(target=self._watch, args=[responses], daemon=True).start()

    def close(self) -> None:
        self._end(make_error("FAILED_PRECONDITION", "the stream is closed"))
        self._end_due = time.monotonic() + self._timeout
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
        with contextlib.ExitStack() as turn:
            turn.enter_context(TURNS.take(call.targets))
            return self._send(call, pick, turn)

    def _send(
        self, call: Call, pick: Callable[[Result], object], turn: contextlib.ExitStack
    ) -> Future[Any]:
        """`turn` holds the call's turn at its running pair, which lasts until the answer."""
        if call.method not in ("Forward", "Backward"):
            raise TypeError(f"a stream carries Forward and Backward, not {call.method}")
        if call.request_id is not None:
            raise TypeError("a stream's calls take no request_id, because they share one RPC")
        check_timeout(call.timeout)
        call.read_running_pair()
        timeout, number = call.timeout or self._timeout, next(self._ids)
        encoded = _encode(call, number, timeout)
        if len(encoded) > self._most_bytes:
            raise ValueError(
                f"the call has {len(encoded)} bytes; a stream takes {self._most_bytes}, "
                "so send it alone"
            )
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()
        self._room.acquire()
        with self._lock:
            if self._ended:
                self._room.release()
                raise self._ended
            self._waiting[number] = (call, pick, future, time.monotonic() + timeout)
            self._outbox.put(encoded)
        until_answered = turn.pop_all()
        future.add_done_callback(lambda _: until_answered.close())
        return future

    def _messages(self) -> Iterator[bytes]:
        """Puts all the calls that are ready into each message."""
        calls: list[bytes] = []
        size = 0
        while encoded := self._outbox.get():
            if size + len(encoded) > self._most_bytes:
                yield b"".join(calls)
                calls, size = [], 0
            calls.append(encoded)
            size += len(encoded)
            if self._outbox.empty():
                yield b"".join(calls)
                calls, size = [], 0
        if calls:
            yield b"".join(calls)

    def _watch(self, rpc: grpc.RpcContext) -> None:
        """Ends the stream if the server lets a time limit pass without a word."""
        while self._receiver.is_alive():
            with self._lock:
                due = min((entry[3] for entry in self._waiting.values()), default=self._end_due)
            if time.monotonic() > due + _GRACE_SECONDS:
                self._overdue = True
                rpc.cancel()
            self._receiver.join(_GRACE_SECONDS / 2)

    def _receive(self, responses: Iterator[bytes]) -> None:
        cause = make_error("UNAVAILABLE", "the stream has ended")
        try:
            for encoded in responses:
                for result in message_class("CallStreamResponse").FromString(encoded).results:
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
            future.set_result(pick(call.finish(getattr(result, call.method.lower()), {})))
        except Exception as error:
            future.set_exception(error)
