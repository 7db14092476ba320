"""Callers that pause at each step of a transfer of 64 MiB, as in misbehaving.py."""

import contextlib
import signal
import subprocess
import time
from collections.abc import Callable, Iterator

import grpc
from misbehaving import (
    MIB,
    MOST_SECONDS,
    SERVICE,
    Misbehaviour,
    Target,
    framed,
    holding,
    open_calls,
    upload_start,
)

SIZE = 64 * MIB
_PART_OF_A_MESSAGE = framed(bytes(MIB))[:1000]


def chunked_start(target: Target, size: int = SIZE, **layout: object) -> bytes:
    x = {"dtype": "DATA_TYPE_FLOAT32", "shape": [size // 1024, 256], **layout}
    request = {"norm": {"kind": "NORM_KIND_LAYER"}, "x": x}
    return target.encode("ChunkedCallRequest", forward=request)


def _whole_chunked_call(target: Target) -> bytes:
    """One row stands for all of x, so that a short body has a large reply."""
    chunk = target.encode("ChunkedCallRequest", tensor="x", data=bytes(1024))
    return framed(chunked_start(target, strides=[0, 1])) + framed(chunk)


def _download(target: Target) -> bytes:
    chunk = target.encode("UploadRequest", tensor={"data": bytes(MIB)})
    messages = [upload_start(target, SIZE)[5:], *[chunk] * (SIZE // MIB)]
    metadata = [("authorization", f"Bearer {target.token}")]
    with grpc.insecure_channel(target.address) as channel:
        reply = channel.stream_unary(SERVICE + "Upload")(iter(messages), 30, metadata)
    handle = target.decode("UploadResponse", reply).tensor.handle
    return framed(target.encode("DownloadRequest", handle=handle))


def _paused(method: str, body: Callable[[Target], bytes], ends: bool = False) -> Misbehaviour:
    """32 calls, on eight connections."""

    def pause(target: Target) -> contextlib.AbstractContextManager[None]:
        call = (SERVICE + method, 4, target.token, body(target), ends)
        return holding(8, lambda: open_calls(target.address, *call))

    return pause


@contextlib.contextmanager
def frozen(target: Target) -> Iterator[None]:
    """A real client with 16 chunked calls under way, whose process is stopped."""
    command = [target.descriptors.parents[1] / "bin/normctl", "bench", "--server", target.address]
    command += ["--sample", "16x64x16384", "--kind", "instance", "--callers", "16"]
    command += ["--allow-errors", "--progress", "--seconds", str(MOST_SECONDS)]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env={"NORMD_TOKEN": target.token}, **pipes) as process:  # type: ignore[call-overload]
        try:
            process.stderr.read(1)
            process.send_signal(signal.SIGSTOP)
            # The calls that it had sent whole are still running.
            time.sleep(0.5)
            yield
        finally:
            process.kill()


STEPS: dict[str, Misbehaviour] = {
    "chunked calls, before the request": _paused("ChunkedCall", lambda _: b""),
    "chunked calls, after the request": _paused("ChunkedCall", lambda t: framed(chunked_start(t))),
    "chunked calls, inside a chunk": _paused(
        "ChunkedCall", lambda t: framed(chunked_start(t)) + _PART_OF_A_MESSAGE
    ),
    "chunked calls, after the last chunk": _paused("ChunkedCall", _whole_chunked_call),
    "chunked calls, with the reply unread": _paused("ChunkedCall", _whole_chunked_call, ends=True),
    "chunked calls of a stopped process": frozen,
    "uploads, before the description": _paused("Upload", lambda _: b""),
    "uploads, after the description": _paused("Upload", lambda t: upload_start(t, SIZE)),
    "uploads, inside a chunk": _paused(
        "Upload", lambda t: upload_start(t, SIZE) + _PART_OF_A_MESSAGE
    ),
    "downloads, before the request": _paused("Download", lambda _: b""),
    "downloads, unread": _paused("Download", _download, ends=True),
}
