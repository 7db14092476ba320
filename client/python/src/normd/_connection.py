"""The channels, and which of them a call takes."""

import asyncio
import contextlib
import itertools
import os
import random
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from ._errors import Error, from_grpc
from ._proto import message_class

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.use_local_subchannel_pool", 1),
    # By default a server that was away could stay unused for two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
]
_LOOPBACK = re.compile(r"(dns:(///)?|ipv[46]:)?(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. With no `ca`, gRPC's own roots are trusted."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None


def _open_channel(address: str, tls: Tls | None, spread: bool) -> grpc.Channel:
    options: list[tuple[str, object]] = [
        *_OPTIONS,
        ("grpc.lb_policy_name", "round_robin" if spread else "pick_first"),
        # A proxy would take a loopback address to mean its own machine.
        ("grpc.enable_http_proxy", int(not _LOOPBACK.fullmatch(address))),
    ]
    if tls is None:
        return grpc.insecure_channel(address, options)
    if (tls.cert is None) != (tls.key is None):
        raise ValueError("tls has a cert or a key alone; expected both or neither")
    if tls.server_name:
        options.append(("grpc.ssl_target_name_override", tls.server_name))
    pems = [Path(path).read_bytes() if path else None for path in (tls.ca, tls.key, tls.cert)]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials(*pems), options)


class Connection:
    def __init__(
        self,
        addresses: Sequence[str],
        tls: Tls | None,
        token: str | None,
        timeout: float | None,
        retries: int,
    ) -> None:
        if not addresses:
            raise ValueError("the list of addresses is empty")
        # gRPC's own complaint would quote the token.
        if token and not all("!" <= character <= "~" for character in token):
            raise ValueError("the token has a space or a character that is not ASCII")
        self.timeout = timeout
        self._retries = retries
        self._metadata = [("authorization", f"Bearer {token}")] if token else []
        self._channels = [_open_channel(one, tls, one.startswith("dns:")) for one in addresses]
        spread = addresses[0].startswith("dns:")
        self._home = _open_channel(addresses[0], tls, False) if spread else self._channels[0]
        self._turns = itertools.count(random.randrange(len(addresses)))

    def close(self) -> None:
        for channel in {self._home, *self._channels}:
            channel.close()

    def _stub(self, channel: grpc.Channel, shape: str, method: str) -> Any:
        return getattr(channel, shape)(
            f"/normd.v1.NormService/{method}",
            message_class(f"{method}Request").SerializeToString,
            message_class(f"{method}Response").FromString,
        )

    def open(self, shape: str, method: str, request: Any, timeout: float | None) -> Any:
        """A streaming call, to the first server."""
        return self._stub(self._home, shape, method)(request, timeout, self._metadata)

    def _attempts(self, method: str, stateful: bool) -> Iterator[tuple[Any, float, float | None]]:
        """Each is a stub, a pause to take first, and a time limit."""
        start, first = time.monotonic(), next(self._turns)
        channels = [self._home] if stateful else self._channels
        for attempt in range(1 if stateful else len(channels) * (self._retries + 1)):
            rounds, place = divmod(attempt, len(channels))
            pause = (
                0.025 * 2 ** min(rounds, 6) * random.uniform(1, 1.5) if rounds and not place else 0
            )
            left = (
                None if self.timeout is None else self.timeout - (time.monotonic() - start) - pause
            )
            if attempt > 0 and left is not None and left <= 0:
                return
            yield (
                self._stub(channels[(first + attempt) % len(channels)], "unary_unary", method),
                pause,
                left,
            )

    @staticmethod
    @contextlib.contextmanager
    def _noting(failures: list[Error]) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            failures.append(from_grpc(error))
            # gRPC says CANCELLED of a call that meets a server as it stops.
            if failures[-1].code not in ("UNAVAILABLE", "CANCELLED"):
                raise failures[-1] from None

    def call(self, method: str, request: Any, stateful: bool) -> Any:
        failures: list[Error] = []
        for stub, pause, timeout in self._attempts(method, stateful):
            if pause:
                time.sleep(pause)
            with self._noting(failures):
                return stub(request, timeout, self._metadata)
        raise failures[-1]

    async def call_async(self, method: str, request: Any, stateful: bool) -> Any:
        failures: list[Error] = []
        for stub, pause, timeout in self._attempts(method, stateful):
            await asyncio.sleep(pause)
            with self._noting(failures):
                return await _awaited(stub.future(request, timeout, self._metadata))
        raise failures[-1]


async def _awaited(call: grpc.Future) -> Any:
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def wake(_call: grpc.Future) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(ended.set)

    call.add_done_callback(wake)
    try:
        await ended.wait()
    except asyncio.CancelledError:
        call.cancel()
        raise
    return call.result()
