"""Times one Python caller's group norm, with whichever normd package it finds, and prints JSON."""

import argparse
import functools
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import grpc
import normd
import numpy as np
from programs import peak_bytes


def bare_call(address: str, request: Path) -> Callable[[], object]:
    stub = grpc.insecure_channel(address).unary_unary("/normd.v1.NormService/Forward")
    return functools.partial(stub, request.read_bytes())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("shape", help="such as 1x16x64")
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--tls-ca")
    parser.add_argument("--bare", type=Path, help="also time grpcio alone, with this request")
    args = parser.parse_args()
    tls = normd.Tls(args.tls_ca, server_name="localhost") if args.tls_ca else None
    client = normd.Client(args.address, tls=tls)
    client.info()
    before = peak_bytes(os.getpid())
    x = np.random.default_rng(0).standard_normal([*map(int, args.shape.split("x"))], np.float32)
    calls: dict[str, Callable[[], object]] = {"package": lambda: client.group_norm(x, 4)}
    if args.bare:
        calls["bare"] = bare_call(args.address, args.bare)
    times: dict[str, list[float]] = {name: [] for name in calls}
    end = time.monotonic() + args.seconds
    # The calls take turns, so that a change in the machine's speed meets both.
    while time.monotonic() < end or len(times["package"]) < 4:
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
    report = {name: statistics.median(own[1:]) for name, own in times.items()}
    # Where the system keeps no peak, the size must be read while an output is held.
    _held = calls["package"]()
    print(json.dumps(report | {"memory_bytes": peak_bytes(os.getpid()) - before}))


if __name__ == "__main__":
    main()
