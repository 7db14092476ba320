"""The client's side of a ChunkedCall."""

import contextlib
import queue
import threading
from collections.abc import Iterator
from typing import Any

import grpc

from ._calls import Call, Result, tensors_of
from ._connection import Attempt
from ._errors import Error, from_grpc, make_error
from ._proto import field_numbers, message_class
from ._tensors import copy_bytes
from ._wire import Data, field_header, take_field

_Request = message_class("ChunkedCallRequest")
_Response = message_class("ChunkedCallResponse")
_DATA = field_numbers("ChunkedCallRequest")["data"]
_FIELDS = {
    "Forward": "forward",
    "Backward": "backward",
    "ComputeMoments": "compute_moments",
    "ComputeGradientSums": "compute_gradient_sums",
}
_CHUNK_BYTES = 1 << 20
# With fewer bytes of input than this, more connections gain nothing.
_LEAST_SPREAD_BYTES = 8 << 20
# A balancer may send each try at joining to another replica.
_MOST_JOINS = 16


class Transfer:
    """One try at a call. Each stream takes the next chunk as soon as it is free."""

    def __init__(self, call: Call, attempt: Attempt, connections: int) -> None:
        self._call = call
        self._attempt = attempt.on_one_replica()
        self._connections = connections if call.input_bytes >= _LEAST_SPREAD_BYTES else 1
        self._lock = threading.Lock()
        self._over = False
        self._failure: BaseException | None = None
        # Each stream, and whether the server has accepted it.
        self._streams: dict[Any, bool] = {}
        self._unsent: Iterator[tuple[str, int, Data]] = iter(())
        self._response: Any = None
        self._outputs: dict[str, memoryview] = {}
        self._missing_bytes = 0

    def run(self) -> Result:
        threads = []
        try:
            first, accepted = self._open(0, {_FIELDS[self._call.method]: self._call.request})
            for connection in range(1, self._connections):
                thread = threading.Thread(target=self._join, args=[connection, accepted.id])
                thread.start()
                threads.append(thread)
            self._receive(first)
            # A connection that is still being made must not hold up a call that is over.
            self._cancel(accepted_too=False)
            for thread in threads:
                thread.join()
        except BaseException as error:
            self._fail(error)
            for thread in threads:
                thread.join()
        if self._failure is not None:
            raise self._failure
        if self._response is None or self._missing_bytes != 0:
            raise make_error("DATA_LOSS", "the server's chunks do not add up to the outputs")
        return self._call.finish(self._response, self._outputs)

    def cancel(self) -> None:
        self._cancel(accepted_too=True)

    def _cancel(self, accepted_too: bool) -> None:
        with self._lock:
            self._over = True
            streams = [one for one, taken in self._streams.items() if accepted_too or not taken]
        for stream in streams:
            stream.cancel()

    def _fail(self, error: BaseException) -> None:
        cause = from_grpc(error) if isinstance(error, grpc.RpcError) else error
        with self._lock:
            # Once one stream has failed, the others are cancelled, which says nothing of the cause.
            if self._failure is None or (_is_cancelled(self._failure) and not _is_cancelled(cause)):
                self._failure = cause
        self.cancel()

    def _open(self, connection: int, start: dict[str, Any]) -> tuple[Any, Any]:
        """Gives the stream, and the server's acceptance of it."""
        go_on: queue.SimpleQueue[bool] = queue.SimpleQueue()
        messages = self._messages(_Request(**start).SerializeToString(), go_on)
        try:
            stream = self._attempt.start("stream_stream", "ChunkedCall", messages, connection)
            self._note(stream, accepted=False)
            accepted = _Response.FromString(next(stream, b"")).accepted
            if not accepted.id:
                raise make_error("DATA_LOSS", "the server did not accept the call's chunks")
            self._note(stream, accepted=True)
            if connection == 0:
                self._unsent = self._chunks(min(accepted.max_chunk_bytes, _CHUNK_BYTES))
            go_on.put(True)
            return stream, accepted
        finally:
            go_on.put(False)

    def _note(self, stream: Any, accepted: bool) -> None:
        with self._lock:
            self._streams[stream] = accepted
            if not self._over:
                return
        stream.cancel()
        raise make_error("CANCELLED", "the call is over")

    def _join(self, connection: int, call_id: str) -> None:
        """The call goes on without a stream that cannot join."""
        stream = None
        with contextlib.suppress(Error, ValueError):
            for _ in range(_MOST_JOINS):
                try:
                    stream, _ = self._open(connection, {"join": call_id})
                    break
                except grpc.RpcError as error:
                    if error.code() != grpc.StatusCode.NOT_FOUND:
                        break
        try:
            if stream is not None:
                self._receive(stream)
        except Exception as error:
            self._fail(error)

    def _chunks(self, size: int) -> Iterator[tuple[str, int, Data]]:
        for name, data in self._call.data.items():
            for offset in range(0, len(data), size):
                yield name, offset, memoryview(data)[offset : offset + size]

    def _messages(self, start: bytes, go_on: "queue.SimpleQueue[bool]") -> Iterator[bytes]:
        yield start
        accepted = go_on.get()
        while accepted:
            with self._lock:
                chunk = next(self._unsent, None)
            if chunk is None:
                return
            name, offset, data = chunk
            head = _Request(tensor=name, offset=offset).SerializeToString()
            yield b"".join((head, field_header(_DATA, len(data)), data))

    def _receive(self, stream: Any) -> None:
        for encoded in stream:
            rest, data = take_field(encoded, _DATA)
            message = _Response.FromString(rest)
            if not message.tensor:
                self._describe(getattr(message, _FIELDS[self._call.method]))
                continue
            copy_bytes(self._outputs[message.tensor], message.offset, data)
            with self._lock:
                self._missing_bytes -= len(data)

    def _describe(self, response: Any) -> None:
        """Every stream gets the same response, and the first to come counts."""
        with self._lock:
            if self._response is not None:
                return
            self._call.check(response)
            self._response = response
            for name, tensor in tensors_of(response).items():
                if not (tensor.handle or tensor.HasField("region")):
                    self._outputs[name] = self._call.memory_for(name, tensor)
            self._missing_bytes = sum(map(len, self._outputs.values()))


def _is_cancelled(error: BaseException) -> bool:
    return isinstance(error, Error) and error.code == "CANCELLED"
