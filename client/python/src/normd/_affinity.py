"""Which of a name's addresses holds a client's state. service.proto gives the rule."""

import hashlib
import re
import socket
from typing import NamedTuple

_NAME = re.compile(r"dns:(?:///)?([^/:\[]+):(\d+)")


class Ranking(NamedTuple):
    host: str
    #: Each is a gRPC address, such as 10.0.0.1:50051. The first is the one to use.
    addresses: list[str]

    @property
    def target(self) -> str:
        return ("ipv6:" if self.addresses[0][0] == "[" else "ipv4:") + ",".join(self.addresses)


def rank_addresses(address: str, affinity: str) -> Ranking | None:
    """Gives None if the name is not known here, which leaves it to gRPC."""
    if not (name := _NAME.fullmatch(address)):
        return None
    host, port = name.groups()
    try:
        found = {str(one[4][0]) for one in socket.getaddrinfo(host, None)}
    except OSError:
        return None
    ranked = sorted(
        {ip for ip in found if ":" not in ip} or found,
        key=lambda ip: hashlib.sha256(f"{affinity} {ip}".encode()).digest(),
    )
    return Ranking(host, [f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}" for ip in ranked])
