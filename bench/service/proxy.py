"""A TCP proxy on loopback, which can delay, balance and cut connections."""

import contextlib
import itertools
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence


def _spawn(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def _shut(*sockets: socket.socket) -> None:
    for one in sockets:
        with contextlib.suppress(OSError):
            one.shutdown(socket.SHUT_RDWR)


class Proxy:
    """Gives each new connection to the next of `servers`, and adds `round_trip` seconds to it."""

    def __init__(self, servers: Sequence[str], round_trip: float = 0) -> None:
        self._ports = itertools.cycle(int(server.rsplit(":", 1)[1]) for server in servers)
        self._delay = round_trip / 2
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        #: For each connection, the bytes that it has carried to the server and back.
        self.carried: list[list[int]] = []
        #: Told a connection's number as it carries bytes. If it says so, that connection is cut.
        self.should_cut: Callable[[int], bool] = lambda _: False
        _spawn(self._accept)

    def __enter__(self) -> "Proxy":
        return self

    def __exit__(self, *_error: object) -> None:
        _shut(*self._sockets)
        for one in self._sockets:
            one.close()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            for number in itertools.count():
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", next(self._ports)))
                self._sockets += (client, server)
                self.carried.append([0, 0])
                for way, (source, target) in enumerate([(client, server), (server, client)]):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    line: queue.Queue[tuple[float, bytes]] = queue.Queue(256)
                    _spawn(self._read, source, line)
                    _spawn(self._write, line, source, target, number, way)

    def _read(self, source: socket.socket, line: "queue.Queue[tuple[float, bytes]]") -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 20):
                line.put((time.monotonic() + self._delay, data))
        line.put((0, b""))

    def _write(
        self,
        line: "queue.Queue[tuple[float, bytes]]",
        source: socket.socket,
        target: socket.socket,
        number: int,
        way: int,
    ) -> None:
        with contextlib.suppress(OSError):
            while (item := line.get())[1] and not self.should_cut(number):
                if (wait := item[0] - time.monotonic()) > 0:
                    time.sleep(wait)
                self.carried[number][way] += len(item[1])
                target.sendall(item[1])
        _shut(source, target)
