"""Times one caller of large tensors: in chunks and as one message, from C++ and from Python."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import AbstractContextManager
from pathlib import Path

from load_rows import SHAPES, Bench, sample
from programs import FREE_PORTS, MIB, Report, Server, serve
from proxy import Proxy

HERE = Path(__file__).parent


def _output(*command: object, **variables: str) -> str:
    words = [str(part) for part in command]
    return subprocess.check_output(
        words, env=os.environ | variables, stderr=subprocess.DEVNULL, text=True
    )


class _Callers:
    def __init__(self, bench: Bench) -> None:
        self._bench = bench

    def serve(self, *flags: object) -> AbstractContextManager[Server]:
        return serve(self._bench.programs / "normd", *FREE_PORTS, *flags)

    def cpp(
        self, server: Server, size: str, transport: str, way: str = "", *flags: object
    ) -> float:
        work = f"{size}, 1 caller, {transport}{way}"
        (report,) = self._bench.run(
            work, [*sample(size), "--transport", transport, *flags], normd=server
        )
        return float(report["p50_seconds"])

    def python(self, server: Server, size: str, *flags: object) -> Report:
        seconds = self._bench.seconds * self._bench.repeats
        command = [sys.executable, HERE / "python_caller.py", server.address, SHAPES[size]]
        report: Report = json.loads(_output(*command, "--seconds", seconds, *flags))
        return report

    def three_ways(self, server: Server, way: str, ca: Path | None = None) -> list[float]:
        """The times of 64 MiB: from C++ as one message and in chunks, and from Python."""
        trust = ["--tls-ca", ca] if ca else []
        name = ["--tls-server-name", "localhost"] if ca else []
        cpp = [self.cpp(server, "64 MiB", one, way, *trust, *name) for one in ("unary", "chunked")]
        return [*cpp, self.python(server, "64 MiB", *trust)["package"]]


def _networks(callers: _Callers, normd: Server, scratch: Path) -> dict[str, list[float]]:
    times = {"Loopback": callers.three_ways(normd, "")}
    cert, key = scratch / "tls.crt", scratch / "tls.key"
    subject = ["-subj", "/CN=normd", "-addext", "subjectAltName=DNS:localhost"]
    _output(
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        *subject,
        "-keyout",
        key,
        "-out",
        cert,
    )
    with callers.serve("--tls-cert", cert, "--tls-key", key) as secure:
        times["Loopback with TLS"] = callers.three_ways(secure, ", TLS", cert)
    for milliseconds in (0, 2):
        with Proxy([normd.address], milliseconds / 1000) as proxy:
            way = f"proxy that adds {milliseconds} ms to a round trip"
            times[f"A {way}"] = callers.three_ways(Server(normd.pid, proxy.address, ""), f", {way}")
    return times


def _growth(callers: _Callers) -> dict[str, str]:
    """Each size has a server of its own, so that the peak of its memory is that size's."""
    per_mib: dict[int, dict[str, float]] = {}
    beyond = []
    for mib in (64, 640):
        with callers.serve() as normd:
            before = normd.peak_bytes()
            cpp = callers.cpp(normd, f"{mib} MiB", "chunked", ", fresh server")
            python = callers.python(normd, f"{mib} MiB")
            totals = {
                "time from C++": cpp,
                "time from Python": python["package"],
                "growth of the server's memory": normd.peak_bytes() - before,
                "growth of Python's memory": python["memory_bytes"],
            }
        per_mib[mib] = {name: total / mib for name, total in totals.items()}
        beyond.append(f"{python['memory_bytes'] / MIB - 2 * mib:.0f} MiB")
    found = {
        f"For each MiB, {name}: 640 MiB ÷ 64 MiB": f"{per_mib[640][name] / (small or 1):.2f}×"
        for name, small in per_mib[64].items()
    }
    return found | {"Python's memory beyond x and y, at 64 and 640 MiB": ", ".join(beyond)}


def compare_large_calls(bench: Bench, core_seconds: float) -> list[str]:
    """Gives two tables. `core_seconds` is PyTorch's time for 64 MiB on one core."""
    callers = _Callers(bench)
    with callers.serve() as normd, tempfile.TemporaryDirectory() as folder:
        networks = _networks(callers, normd, Path(folder))
        unary, chunked, _ = networks["Loopback"]
        found = {
            "64 MiB from C++: in chunks ÷ as one message": f"{chunked / unary:.2f}×",
            "64 MiB from C++: in chunks ÷ PyTorch on one core": f"{chunked / core_seconds:.2f}×",
        }
        request = Path(folder) / "request.bin"
        _output(bench.programs / "normctl", "bench", *sample("4 KiB"), "--write-request", request)
        small = callers.python(normd, "4 KiB", "--bare", request)
        found[f"4 KiB from Python: this package ÷ bare grpcio ({small['bare'] * 1e6:.0f} µs)"] = (
            f"{small['package'] / small['bare']:.2f}×"
        )
        (alone,) = bench.run("4 KiB, 1 caller", [*sample("4 KiB")], normd=normd)
        found["4 KiB: p99 beside one caller of 64 MiB in chunks ÷ p99 alone"] = (
            f"{bench.p99_beside(normd, 'chunked', 1) / alone['p99_seconds']:.1f}×"
        )
    found |= _growth(callers)
    return [
        "| One caller | Measured |\n|---|--:|",
        *(f"| {name} | {value} |" for name, value in found.items()),
        "\n| 64 MiB, p50 in ms | C++, one message | C++, chunks | Python, chunks |",
        "|---|--:|--:|--:|",
        *(
            f"| {name} | {' | '.join(f'{one * 1e3:.0f}' for one in times)} |"
            for name, times in networks.items()
        ),
    ]
