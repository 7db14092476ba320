"""Callers that misbehave, each towards a server that this machine has started on loopback.

Each is a context manager. It misbehaves for as long as its block runs, and for at most a minute.
"""

import contextlib
import functools
import socket
import struct
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc
from google.protobuf import descriptor_pb2, message_factory

MIB = 1 << 20
SERVICE = "/normd.v1.NormService/"
CHECK = "/grpc.health.v1.Health/Check"
REFLECTION = "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"
MOST_SECONDS = 60


@functools.cache
def _messages(descriptors: Path) -> Any:
    files = descriptor_pb2.FileDescriptorSet.FromString(descriptors.read_bytes())
    return message_factory.GetMessages(files.file)


@dataclass(frozen=True)
class Target:
    address: str
    health: str
    metrics: str
    #: The token of the identity that misbehaves.
    token: str
    #: The build's proto/normd.binpb.
    descriptors: Path

    def encode(self, name: str, **fields: object) -> bytes:
        message = _messages(self.descriptors)[f"normd.v1.{name}"](**fields)
        encoded: bytes = message.SerializeToString()
        return encoded

    def decode(self, name: str, encoded: bytes) -> Any:
        return _messages(self.descriptors)[f"normd.v1.{name}"].FromString(encoded)


def connect(address: str) -> socket.socket:
    if address.startswith("unix:"):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(address.removeprefix("unix:"))
        return connection
    host, _, port = address.rpartition(":")
    if host != "127.0.0.1":
        raise ValueError(f"{address} is not on loopback")
    return socket.create_connection((host, int(port)), timeout=10)


def frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return struct.pack(">I", len(payload))[1:] + struct.pack(">BBI", kind, flags, stream) + payload


def framed(message: bytes) -> bytes:
    return struct.pack(">BI", 0, len(message)) + message


def open_calls(
    address: str, path: str, count: int, token: str = "", body: bytes = b"", ends: bool = False
) -> socket.socket:
    """Opens calls in bare HTTP/2. Each sends a short body, and reads nothing."""
    headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "localhost"}
    headers |= {"content-type": "application/grpc", "te": "trailers"}
    if token:
        headers["authorization"] = f"Bearer {token}"
    block = b"".join(
        bytes([0, len(name)]) + name.encode() + bytes([len(value)]) + value.encode()
        for name, value in headers.items()
    )
    # These are the preface, our settings, and the acknowledgement of the server's.
    frames = [b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", frame(4, 0, 0), frame(4, 1, 0)]
    for stream in range(1, 2 * count, 2):
        frames.append(frame(1, 4, stream, block))
        if body:
            frames.append(frame(0, int(ends), stream, body))
    connection = connect(address)
    with contextlib.suppress(ConnectionError):
        connection.sendall(b"".join(frames))
    return connection


@contextlib.contextmanager
def holding(count: int, make: Callable[[], socket.socket]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(make())
        yield


@contextlib.contextmanager
def repeating(
    callers: int, address: str, path: str, message: bytes, token: str = "", timeout: float = 5
) -> Iterator[None]:
    stop = threading.Event()
    limit = time.monotonic() + MOST_SECONDS
    metadata = [("authorization", f"Bearer {token}")] if token else []

    def call_again_and_again() -> None:
        with grpc.insecure_channel(address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            while not stop.wait(0.001) and time.monotonic() < limit:
                with contextlib.suppress(grpc.RpcError):
                    channel.unary_unary(path)(message, timeout=timeout, metadata=metadata)

    threads = [threading.Thread(target=call_again_and_again) for _ in range(callers)]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def padded_request(target: Target) -> bytes:
    """A small call in 2 MB of fields that the server does not know."""
    x = {"shape": [4], "values": [1, 2, 3, 4]}
    request = target.encode("ForwardRequest", norm={"kind": "NORM_KIND_LAYER"}, x=x)
    return request + b"\xf8\x07\x01" * 666_000


def overlapping_request(target: Target) -> bytes:
    """A backward call of a few hundred bytes, whose strides cover 2²⁹ elements."""
    shape = [16] * 7 + [2]
    x = {"dtype": "DATA_TYPE_FLOAT16", "shape": shape, "strides": [1] * 8, "data": bytes(214)}
    norm = {"kind": "NORM_KIND_BATCH"}
    return target.encode("BackwardRequest", norm=norm, x=x, dy=x, outputs=["OUTPUT_DBIAS"])


def upload_start(target: Target, size: int) -> bytes:
    tensor = {"dtype": "DATA_TYPE_FLOAT32", "shape": [size // 4]}
    return framed(target.encode("UploadRequest", tensor=tensor))


Misbehaviour = Callable[[Target], contextlib.AbstractContextManager[None]]

WITHOUT_A_TOKEN: dict[str, Misbehaviour] = {
    "600 idle connections": lambda t: holding(600, lambda: connect(t.address)),
    "100 idle connections to the metrics port": lambda t: holding(100, lambda: connect(t.metrics)),
    "100,000 health checks of headers alone": lambda t: holding(
        100, lambda: open_calls(t.address, CHECK, 1000)
    ),
    "the same on the health port": lambda t: holding(
        100, lambda: open_calls(t.health, CHECK, 1000)
    ),
    "12 reflection requests of 40 MiB": lambda t: repeating(
        12, t.address, REFLECTION, bytes(40 * MIB)
    ),
    "a health check of 256 MiB": lambda t: repeating(1, t.address, CHECK, bytes(256 * MIB)),
}

WITH_A_TOKEN: dict[str, Misbehaviour] = {
    "160 connections with calls of headers alone": lambda t: holding(
        160, lambda: open_calls(t.address, SERVICE + "Forward", 1, t.token)
    ),
    "8 paused uploads on one connection": lambda t: holding(
        1, lambda: open_calls(t.address, SERVICE + "Upload", 8, t.token, upload_start(t, 4096))
    ),
    "the starts of 64 uploads of 64 MiB": lambda t: holding(
        1, lambda: open_calls(t.address, SERVICE + "Upload", 64, t.token, upload_start(t, 64 * MIB))
    ),
    "256 idle streams": lambda t: holding(
        1, lambda: open_calls(t.address, SERVICE + "CallStream", 256, t.token)
    ),
    "requests of 2 MB of unknown fields": lambda t: repeating(
        4, t.address, SERVICE + "Forward", padded_request(t), t.token
    ),
    "tiny calls over 2²⁹ elements, given up after 1 s": lambda t: repeating(
        2, t.address, SERVICE + "Backward", overlapping_request(t), t.token, timeout=1
    ),
}
