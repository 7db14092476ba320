"""Times one well-behaved identity beside each caller that misbehaves, and beside overload.

A failed or wrong call of that identity fails the run, as does memory past the documented sum.
"""

import argparse
import contextlib
import functools
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import misbehaving
import pausing
from programs import FREE_PORTS, MIB, Report, Server, load, memory_budget, serve, start_load

HERE = Path(__file__).parent
LIMITS = {
    "host-memory": 2048 * MIB,
    "max-message-bytes": 66 * MIB,
    "max-queued-bytes": 1024 * MIB,
    "max-resident-bytes": 1024 * MIB,
    "arrival-slots": 16,
    "max-waiting-calls": 256,
    "window-bytes": 64 << 10,
    "max-streams": 64,
    "max-connections": 512,
}
SMALL = ["--sample", "1x16x64", "--kind", "group", "--groups", "4"]
LARGE = ["--sample", "16x64x16384", "--kind", "instance"]


@contextlib.contextmanager
def overload(programs: Path, server: Server, token: Path, *work: object) -> Iterator[None]:
    """Offers ten times the rate that a closed loop reaches."""
    flags = [*work, "--token-file", token, "--allow-errors", "--retries", 0]
    peak = load(programs, server, *flags, "--callers", 16, "--seconds", 1, "--warmup", 0.2)
    rate = 10 * peak["calls_per_second"]
    process = start_load(programs, server, *flags, "--callers", 64, "--rate", rate, "--seconds", 60)
    try:
        time.sleep(1)
        yield
        if process.poll() is not None:
            raise RuntimeError("the overload ended too soon")
    finally:
        process.kill()
        process.communicate()


def nobody(_target: misbehaving.Target) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def time_small_calls(programs: Path, server: Server, folder: Path, seconds: float) -> Report:
    own = [*SMALL, "--token-file", folder / "b", "--verify", "--retries", 0, "--timeout", 5]
    report = load(programs, server, *own, "--seconds", seconds, "--warmup", 0.1)
    for transport in ("stream", "handle"):
        load(programs, server, *own, "--transport", transport, "--seconds", 0.05, "--warmup", 0)
    return report


def target_of(programs: Path, server: Server) -> misbehaving.Target:
    return misbehaving.Target(
        server.address,
        re.findall(r"health at (\S+)", server.log)[0],
        re.findall(r"metrics at http://([^/]+)", server.log)[0],
        "the-token-of-team-a",
        programs / "../proto/normd.binpb",
    )


def beside_pauses(programs: Path, server: Server, folder: Path, seconds: float) -> list[str]:
    """For nobody and for each step: the p99 of 4 KiB calls, and the longest call of all."""
    large = [*LARGE, "--token-file", folder / "b", "--retries", 0, "--warmup", 0, "--allow-errors"]
    cells, alone = [], 0.0
    for pause in (nobody, *pausing.STEPS.values()):
        with pause(target_of(programs, server)):
            small = time_small_calls(programs, server, folder, 3 * seconds)
            report = load(programs, server, *large, "--seconds", 0.2)
        if report["errors"]:
            raise RuntimeError(f"a call of 64 MiB failed: {report['errors']}")
        alone = alone or small["p99_seconds"]
        longest = max(small["max_seconds"], report["max_seconds"])
        cells.append(f"{small['p99_seconds'] / alone:.1f}×, {longest:.2f} s")
        print(cells[-1], file=sys.stderr)
    return cells


def beside_others(programs: Path, server: Server, folder: Path, seconds: float) -> list[str]:
    flood = functools.partial(overload, programs, server, folder / "a")
    others: dict[str, misbehaving.Misbehaviour] = {
        "nobody": nobody,
        **{f"{name}, with no token": one for name, one in misbehaving.WITHOUT_A_TOKEN.items()},
        **misbehaving.WITH_A_TOKEN,
        "10× overload of 4 KiB calls": lambda _: flood("--workload", HERE / "small.json"),
        "10× overload of calls up to 64 MiB": lambda _: flood("--workload", HERE / "soak.json"),
    }
    rows, alone = [], 0.0
    for name, other in others.items():
        with other(target_of(programs, server)):
            report = time_small_calls(programs, server, folder, seconds)
        p50, p99 = report["p50_seconds"] * 1e6, report["p99_seconds"] * 1e6
        alone = alone or p99
        cells = f"{p50:,.0f} | {p99:,.0f} | {p99 / alone:.1f}× | {server.peak_bytes() / MIB:,.0f}"
        rows.append(f"| {name} | {cells} |")
        print(rows[-1], file=sys.stderr)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--out", type=Path, default=Path("docs/results"))
    parser.add_argument("--seconds", type=float, default=1)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    limits = [f"--{name}={value}" for name, value in LIMITS.items()]
    flags = [*FREE_PORTS, "--health-listen=127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tokens").write_text("a the-token-of-team-a\nb the-token-of-team-b\n")
        for identity in "ab":
            (folder / identity).write_text(f"the-token-of-team-{identity}")
        tokens = ["--token-file", folder / "tokens"]
        setups: dict[str, list[object]] = {
            "No tokens": [],
            "Tokens": [*tokens],
            "Tokens, and a share of 0.5": [*tokens, "--identity-share=0.5"],
        }
        columns = []
        for setup in setups.values():
            with serve(args.bin / "normd", *flags, *setup) as server:
                columns.append(beside_pauses(args.bin, server, folder, args.seconds))
        with serve(args.bin / "normd", *flags, *limits, *setup) as server:
            rows = beside_others(args.bin, server, folder, args.seconds)
            peak, device = server.peak_bytes(), server.device()
    paused = zip(["nobody", *pausing.STEPS], *columns, strict=True)
    budget = memory_budget(LIMITS)
    lines = [
        f"# Sharing {device}\n",
        "One identity makes 4 KiB calls, one at a time. None of its calls failed.",
        f"The documented sum allows the server {budget / MIB:,.0f} MiB.\n",
        "| Beside | p50, µs | p99, µs | p99 divided by p99 alone | Peak memory so far, MiB |",
        "|---|--:|--:|--:|--:|",
        *rows,
        "",
        "Each cell has the p99 of 4 KiB calls divided by their p99 alone, and then the longest",
        "call of 4 KiB or 64 MiB. The server has its default limits.\n",
        f"| Beside paused | {' | '.join(setups)} |",
        "|---|--:|--:|--:|",
        *(f"| {' | '.join(cells)} |" for cells in paused),
        "",
    ]
    (args.out / "sharing.md").write_text("\n".join(lines))
    if peak > budget:
        parser.exit(1, f"the server took {peak:,} bytes, past the sum of {budget:,}\n")


if __name__ == "__main__":
    main()
