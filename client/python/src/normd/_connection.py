"""The channels, and which of them a call takes."""

import itertools
import math
import os
import random
import re
import secrets
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import grpc

from ._affinity import rank_addresses

_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.http2.max_frame_size", 4 << 20),
    # A window that grows by itself lets gRPC hold hundreds of MiB of a reply that Python has yet
    # to read.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 4 << 20),
    ("grpc.use_local_subchannel_pool", 1),
    # By default a server that was away could stay unused for two minutes.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Only pings and a limit on connecting show that a server has frozen.
    ("grpc.keepalive_time_ms", 5000),
    ("grpc.keepalive_timeout_ms", 8000),
    ("grpc.http2.ping_timeout_ms", 8000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.min_reconnect_backoff_ms", 5000),
    # A replica that holds state must not be passed over because it is slow to connect.
    ("grpc.happy_eyeballs_connection_attempt_delay_ms", 2000),
]
_AFFINITY = "normd-affinity"
_LOOKUP_SECONDS = 5
_LOOPBACK = re.compile(r"(dns:(///)?|ipv[46]:)?(localhost|127(\.\d+){3}|\[::1\])(:\d+)?")


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. With no `ca`, gRPC's own roots are trusted."""

    ca: str | os.PathLike[str] | None = None
    cert: str | os.PathLike[str] | None = None
    key: str | os.PathLike[str] | None = None
    server_name: str | None = None


def _credentials(tls: Tls) -> grpc.ChannelCredentials:
    if (tls.cert is None) != (tls.key is None):
        raise ValueError("tls has a cert or a key alone; expected both or neither")
    pems = [Path(path).read_bytes() if path else None for path in (tls.ca, tls.key, tls.cert)]
    return grpc.ssl_channel_credentials(*pems)


def _is_plain(text: str) -> bool:
    return all("!" <= character <= "~" for character in text)


def _check_header(name: str, value: str) -> None:
    if not (0 < len(value) <= 128 and _is_plain(value)):
        raise ValueError(f"{name} must be 1 to 128 ASCII characters, with no space")


def check_timeout(timeout: float | None) -> None:
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout is {timeout}; expected more than 0 seconds")


class Server:
    """The connections to one address. Each is made when it is first used."""

    def __init__(
        self, address: str, tls: Tls | None, spread: bool, options: Mapping[str, object]
    ) -> None:
        self._address = address
        self._credentials = None if tls is None else _credentials(tls)
        self._options: list[tuple[str, object]] = [
            *_OPTIONS,
            ("grpc.lb_policy_name", "round_robin" if spread else "pick_first"),
            # A proxy would take a loopback address to mean its own machine.
            ("grpc.enable_http_proxy", int(not _LOOPBACK.fullmatch(address))),
        ]
        if tls is not None and tls.server_name:
            self._options.append(("grpc.ssl_target_name_override", tls.server_name))
        self._options = list({**dict(self._options), **options}.items())
        #: A call has failed or missed its deadline, and the server has not answered since.
        self.failed = False
        self._probe: Any = None
        self._lock = threading.Lock()
        self._closed = False
        self._channels: dict[int, grpc.Channel] = {}
        self._stubs: dict[tuple[str, str, int], Any] = {}

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for channel in self._channels.values():
                channel.close()

    def is_down(self, metadata: Sequence[tuple[str, str]]) -> bool:
        """After a failure, it is down until it answers a call that waits in the background."""
        probe = self._probe
        if not self.failed or (probe and not probe.done()):
            return self.failed
        if probe and probe.code() != grpc.StatusCode.UNAVAILABLE:
            self.failed, self._probe = False, None
        else:
            ask = self.stub("unary_unary", "GetServerInfo", 0).future
            self._probe = ask(b"", metadata=metadata or None, wait_for_ready=True)
        return self.failed

    def stub(self, shape: str, method: str, connection: int) -> Any:
        """It takes and gives messages as bytes. `shape` is such as "unary_unary"."""
        key = (shape, method, connection)
        if key not in self._stubs:
            channel = self._channel(connection)
            self._stubs[key] = getattr(channel, shape)(f"/normd.v1.NormService/{method}")
        return self._stubs[key]

    def _channel(self, connection: int) -> grpc.Channel:
        with self._lock:
            if self._closed:
                raise ValueError("the client is closed")
            if connection not in self._channels:
                self._channels[connection] = (
                    grpc.insecure_channel(self._address, self._options)
                    if self._credentials is None
                    else grpc.secure_channel(self._address, self._credentials, self._options)
                )
            return self._channels[connection]


class Home:
    """The replica that holds a client's state, of all those behind a dns: address."""

    def __init__(
        self, address: str, affinity: str, tls: Tls | None, options: Mapping[str, object]
    ) -> None:
        self._address, self._affinity, self._tls, self._options = address, affinity, tls, options
        self._lock = threading.Lock()
        self._next_lookup = 0.0
        self._chosen = ""
        # Calls may still be using the earlier ones.
        self._servers = [Server(address, tls, False, options)]

    def close(self) -> None:
        with self._lock:
            self._next_lookup = math.inf
            for server in self._servers:
                server.close()

    def is_stale(self) -> bool:
        """Whether `server` would wait for a name server."""
        return time.monotonic() >= self._next_lookup

    def server(self) -> Server:
        """It stays the same while the name lists it, so that a new replica takes no handles."""
        with self._lock:
            if self.is_stale():
                ranking = rank_addresses(self._address, self._affinity)
                self._next_lookup = time.monotonic() + _LOOKUP_SECONDS
                if ranking and self._chosen not in ranking.addresses:
                    self._chosen = ranking.addresses[0]
                    name = (self._tls and self._tls.server_name) or ranking.host
                    own = {"grpc.ssl_target_name_override": name, "grpc.enable_http_proxy": 0}
                    options = {**own, **self._options}
                    self._servers.append(Server(ranking.target, self._tls, False, options))
            return self._servers[-1]


class Attempt(NamedTuple):
    """One try at a call, which is to begin after `pause` seconds."""

    server: Server
    pause: float
    deadline: float
    metadata: tuple[tuple[str, str], ...]

    def on_one_replica(self) -> "Attempt":
        """For a call of several streams, which a proxy must not part."""
        if _AFFINITY in dict(self.metadata):
            return self
        return self._replace(metadata=(*self.metadata, (_AFFINITY, secrets.token_hex(4))))

    def start(
        self, shape: str, method: str, request: Any, connection: int = 0, future: bool = False
    ) -> Any:
        stub = self.server.stub(shape, method, connection)
        left = None if self.deadline == math.inf else self.deadline - time.monotonic()
        return (stub.future if future else stub)(request, left, self.metadata or None)


class Connection:
    def __init__(
        self,
        addresses: Sequence[str],
        tls: Tls | None,
        token: str | None,
        timeout: float | None,
        retries: int,
        connections: int,
        affinity: str,
        options: Mapping[str, object],
    ) -> None:
        if not addresses:
            raise ValueError("the list of addresses is empty")
        # gRPC's own complaint would quote the token.
        if token and not _is_plain(token):
            raise ValueError("the token has a space or a character that is not ASCII")
        if not 0 <= connections <= 16:
            raise ValueError(f"connections is {connections}; expected 0 to 16")
        _check_header("affinity", affinity)
        self._affinity = affinity
        self.timeout = math.inf if timeout is None else timeout
        self.connections = connections
        self._retries = retries
        self._metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._servers = [Server(one, tls, one.startswith("dns:"), options) for one in addresses]
        spread = addresses[0].startswith("dns:")
        self.home = Home(addresses[0], affinity, tls, options) if spread else None
        self._turns = itertools.count(random.randrange(len(addresses)))

    def close(self) -> None:
        for server in filter(None, (self.home, *self._servers)):
            server.close()

    def only_attempt(self, timeout: float | None = None) -> Attempt:
        """For a call that goes to the first server and is not retried."""
        return next(self.attempts(True, timeout))

    def attempts(
        self, stateful: bool, timeout: float | None = None, request_id: str | None = None
    ) -> Iterator[Attempt]:
        check_timeout(timeout)
        metadata: tuple[tuple[str, str], ...] = self._metadata
        if request_id is not None:
            _check_header("request_id", request_id)
            metadata += (("x-request-id", request_id),)
        deadline = time.monotonic() + (self.timeout if timeout is None else timeout)
        first = next(self._turns)
        servers = self._servers
        if stateful:
            servers = [self.home.server() if self.home else servers[0]]
            metadata += ((_AFFINITY, self._affinity),)
        elif len(servers) > 1:
            up = [one for one in servers if not one.is_down(self._metadata)] or servers
            first %= len(up)
            servers = up[first:] + up[:first] + [one for one in servers if one not in up]
        for attempt in range(1 if stateful else len(servers) * (self._retries + 1)):
            rounds, place = divmod(attempt, len(servers))
            pause = (
                0.025 * 2 ** min(rounds, 6) * random.uniform(1, 1.5) if rounds and not place else 0
            )
            if attempt > 0 and time.monotonic() + pause >= deadline:
                return
            yield Attempt(servers[place], pause, deadline, metadata)
