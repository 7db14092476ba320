"""Servers and load on loopback, for the service's benchmarks."""

import contextlib
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Report = dict[str, Any]
FREE_PORTS = ["--listen", "127.0.0.1:0", "--metrics-listen", "127.0.0.1:0"]
MIB = 1 << 20


def memory_budget(limits: dict[str, int]) -> int:
    """The sum in docs/memory.md, for these values of the flags."""
    slots = limits["arrival-slots"]
    return (
        limits["host-memory"]
        + limits["max-queued-bytes"]
        + (2 * slots + (slots + 3) // 4) * limits["max-message-bytes"]
        + limits["max-waiting-calls"] * limits["window-bytes"]
        + limits["max-connections"] * (128 << 10)
        + (8 * limits["max-streams"] + 256 + 512) * MIB
    )


def peak_bytes(pid: int) -> int:
    """Some sandboxes keep no peak, and there this is the present size."""
    status = Path(f"/proc/{pid}/status").read_text()
    return max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status))) << 10


@dataclass
class Server:
    pid: int
    address: str
    log: str

    def device(self) -> str:
        return str(re.findall(r"using \S+ \((.*?)\)", self.log)[0])

    def peak_bytes(self) -> int:
        return peak_bytes(self.pid)

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rsplit(")", 1)[1].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


@contextlib.contextmanager
def serve(*command: object) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen([str(part) for part in command], stderr=log)
        try:
            while not (
                found := re.search(r"listening on (\S+)\n", text := Path(log.name).read_text())
            ):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} did not start: {text}")
                time.sleep(0.05)
            yield Server(process.pid, found[1], text)
        finally:
            process.terminate()
            process.wait()


def start_load(programs: Path, server: Server, *flags: object) -> "subprocess.Popen[str]":
    command = [programs / "normctl", "bench", "--json", "--server", server.address, *flags]
    return subprocess.Popen([str(part) for part in command], stdout=subprocess.PIPE, text=True)


def finish(process: "subprocess.Popen[str]") -> Report:
    output = process.communicate()[0]
    if process.returncode != 0:
        raise RuntimeError(f"{process.args!r} failed: {output}")
    report: Report = json.loads(output)
    return report


def load(programs: Path, server: Server, *flags: object) -> Report:
    return finish(start_load(programs, server, *flags))
