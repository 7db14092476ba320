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
from programs import FREE_PORTS, MIB, Server, load, memory_budget, serve, start_load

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


def measure(programs: Path, server: Server, folder: Path, seconds: float) -> list[str]:
    def timed() -> tuple[float, float]:
        own = [*SMALL, "--token-file", folder / "b", "--verify", "--retries", 0, "--timeout", 5]
        report = load(programs, server, *own, "--seconds", seconds, "--warmup", 0.1)
        for transport in ("stream", "handle"):
            load(programs, server, *own, "--transport", transport, "--seconds", 0.05, "--warmup", 0)
        return report["p50_seconds"] * 1e6, report["p99_seconds"] * 1e6

    target = misbehaving.Target(
        server.address,
        re.findall(r"health at (\S+)", server.log)[0],
        re.findall(r"metrics at http://([^/]+)", server.log)[0],
        "the-token-of-team-a",
        programs / "../proto/normd.binpb",
    )
    flood = functools.partial(overload, programs, server, folder / "a")
    others: dict[str, misbehaving.Misbehaviour] = {
        "nobody": lambda _: contextlib.nullcontext(),
        **{f"{name}, with no token": one for name, one in misbehaving.WITHOUT_A_TOKEN.items()},
        **misbehaving.WITH_A_TOKEN,
        "10× overload of 4 KiB calls": lambda _: flood("--workload", HERE / "small.json"),
        "10× overload of calls up to 64 MiB": lambda _: flood("--workload", HERE / "soak.json"),
    }
    rows, alone = [], 0.0
    for name, other in others.items():
        with other(target):
            p50, p99 = timed()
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
    flags = [f"--{name}={value}" for name, value in LIMITS.items()]
    flags += ["--identity-share=0.5", "--health-listen=127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "tokens").write_text("a the-token-of-team-a\nb the-token-of-team-b\n")
        for identity in "ab":
            (folder / identity).write_text(f"the-token-of-team-{identity}")
        with serve(
            args.bin / "normd", *FREE_PORTS, *flags, "--token-file", folder / "tokens"
        ) as server:
            rows = measure(args.bin, server, folder, args.seconds)
            peak, device = server.peak_bytes(), server.device()
    budget = memory_budget(LIMITS)
    lines = [
        f"# Sharing {device}\n",
        "One identity makes 4 KiB calls, one at a time. None of its calls failed.",
        f"The documented sum allows the server {budget / MIB:,.0f} MiB.\n",
        "| Beside | p50, µs | p99, µs | p99 divided by p99 alone | Peak memory so far, MiB |",
        "|---|--:|--:|--:|--:|",
        *rows,
        "",
    ]
    (args.out / "sharing.md").write_text("\n".join(lines))
    if peak > budget:
        parser.exit(1, f"the server took {peak:,} bytes, past the sum of {budget:,}\n")


if __name__ == "__main__":
    main()
