"""Runs normctl bench, and keeps a table with a row for each run."""

import sys
import time
from pathlib import Path

from programs import Report, Server, finish, load, start_load

SHAPES = {
    "4 KiB": "1x16x64",
    "16 MiB": "4x64x16384",
    "64 MiB": "16x64x16384",
    "640 MiB": "160x64x16384",
}


def sample(size: str) -> list[str]:
    return ["--sample", SHAPES[size], "--kind", "group", "--groups", "4"]


class Bench:
    def __init__(self, programs: Path, seconds: float, repeats: int) -> None:
        self.programs = programs
        self.flags = ["--seconds", seconds, "--warmup", seconds / 4]
        self.seconds = seconds
        self.repeats = repeats
        self.rows: list[str] = []

    def run(self, work: str, flags: list[object], **servers: Server) -> list[Report]:
        """Takes the servers in turn, and gives each one's median run."""
        runs: dict[str, list[Report]] = {name: [] for name in servers}
        for _ in range(self.repeats):
            for name, server in servers.items():
                runs[name].append(load(self.programs, server, *self.flags, *flags))
        medians = []
        for name, reports in runs.items():
            r = sorted(reports, key=lambda r: float(r["calls_per_second"]))[self.repeats // 2]
            medians.append(r)
            cells = [
                work,
                name,
                f"{r['calls_per_second']:,.0f}",
                f"{r['bytes_per_second'] / 1e9:.2f}",
                *(f"{r[key] * 1e6:,.0f}" for key in ("p50_seconds", "p99_seconds")),
                f"{r['mean_batch_size']:.1f}",
            ]
            self.rows.append(f"| {' | '.join(cells)} |")
            print(self.rows[-1], file=sys.stderr)
        return medians

    def p99_beside(self, normd: Server, transport: str, callers: int = 2) -> float:
        seconds = self.repeats * (self.seconds * 1.25 + 0.3) + 3
        flags = ["--callers", callers, "--transport", transport, "--seconds", seconds]
        large = start_load(self.programs, normd, *sample("64 MiB"), *flags)
        time.sleep(2.5)
        work = f"4 KiB, 1 caller, beside {callers} of 64 MiB by {transport}"
        (small,) = self.run(work, [*sample("4 KiB")], normd=normd)
        if large.poll() is not None:
            raise RuntimeError("the large load ended too soon")
        finish(large)
        return float(small["p99_seconds"])
