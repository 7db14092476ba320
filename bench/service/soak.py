"""Offers a server on loopback ten times what it can take, and checks every reply.

Beside that load, some callers give up early and others are killed. It then overloads the server
with calls that have deadlines, and times single calls of 16 and 160 MiB. Wrong, lost or unanswered
calls and leaks fail it; speed and memory are reported.
"""

import argparse
import re
import subprocess
import time
import urllib.request
from collections import Counter
from pathlib import Path

from programs import FREE_PORTS, MIB, Report, Server, finish, load, memory_budget, serve, start_load

HERE = Path(__file__).parent
CHECKED = ["--verify", "--retries", 0]
MIX = ["--workload", HERE / "soak.json", *CHECKED]
# One alone would be the bottleneck: its callers share one poll set.
PROCESSES = 4
LIMITS = {
    "host-memory": 2048 * MIB,
    "max-message-bytes": 66 * MIB,
    "max-queued-bytes": 1024 * MIB,
    "arrival-slots": 16,
    "max-waiting-calls": 64,
    "window-bytes": 64 << 10,
    "max-streams": 8,
    "max-connections": 1024,
}
TIMED: dict[str, list[object]] = {
    "2 MiB": ["--sample", "2x16x16384"],
    "16 MiB in one message": ["--sample", "4x64x16384", "--chunk-connections", 0],
    "16 MiB in chunks": ["--sample", "4x64x16384"],
}
BUDGET = memory_budget(LIMITS)
HELD = ["normd_queued_bytes", "normd_inflight_bytes", "normd_waiting_calls", "normd_streams"]
MEMORY = {"Host": "process_resident_memory_bytes", "GPU": "normd_gpu_memory_used_bytes"}


def scrape(server: Server) -> dict[str, float]:
    url = re.findall(r"metrics at (\S+)", server.log)[0]
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        found = re.findall(r"^(\w+)\S* (\S+)$", page.read().decode(), re.M)
    return {name: float(value) for name, value in found}


def errors(reports: list[Report]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for report in reports:
        counts.update({code: error["count"] for code, error in report["errors"].items()})
    return counts


def total(reports: list[Report], field: str) -> float:
    return float(sum(report[field] for report in reports))


def share_out(
    programs: Path, server: Server, processes: int, callers: int, rate: float, *flags: object
) -> "list[subprocess.Popen[str]]":
    each = [*flags, "--callers", max(callers // processes, 1), "--rate", rate / processes]
    return [start_load(programs, server, *each, "--seed", seed) for seed in range(processes)]


def find_peak(programs: Path, server: Server, seconds: float) -> tuple[float, float]:
    """The most calls, and the most bytes, that any closed loop gets through in a second."""
    trials = [
        [
            finish(part)
            for part in share_out(programs, server, *trial, 0, *MIX, "--seconds", seconds)
        ]
        for trial in ((1, 32), (PROCESSES, 16), (PROCESSES, 32))
    ]
    return (
        max(total(trial, "calls_per_second") for trial in trials),
        max(total(trial, "bytes_per_second") for trial in trials),
    )


def overload(programs: Path, server: Server, seconds: float, callers: int) -> dict[str, str]:
    brief = max(seconds / 60, 1)
    peak_calls, peak_bytes = find_peak(programs, server, brief)
    long = ["--allow-errors", "--seconds", seconds]
    main = share_out(
        programs, server, PROCESSES, callers, 10 * peak_calls, *MIX, *long, "--timeout", 60
    )
    hasty = start_load(
        programs, server, *MIX, *long, "--rate", 20, "--callers", 4, "--timeout", 0.01
    )
    victims = [
        ["--workload", HERE / "small.json", "--transport", "stream", "--rate", 2000],
        ["--sample", "4x64x16384", "--kind", "instance", "--callers", 2],
    ]
    samples, killed = [], 0
    try:
        while any(part.poll() is None for part in main):
            victim = start_load(
                programs, server, *victims[killed % 2], "--allow-errors", "--seconds", 30
            )
            time.sleep(1)
            victim.kill()
            victim.communicate()
            killed += 1
            time.sleep(2)
            samples.append(scrape(server))
        reports, early = [finish(part) for part in main], finish(hasty)
    finally:
        for process in (*main, hasty):
            process.kill()
    failed = errors(reports)
    if set(failed) - {"RESOURCE_EXHAUSTED", "RESET"}:
        raise RuntimeError(f"calls were lost or unanswered: {[each['errors'] for each in reports]}")
    time.sleep(1)
    if leaked := {name: value for name, value in scrape(server).items() if name in HELD and value}:
        raise RuntimeError(f"the server still holds {leaked}")

    calls = total(reports, "calls")
    offered = (calls + failed.total()) / max(report["seconds"] for report in reports)
    goodput = (
        total(reports, "calls_per_second") / peak_calls,
        total(reports, "bytes_per_second") / peak_bytes,
    )
    # Well under 100%, the server or its host has slowed, and that is part of the goodput's loss.
    afterwards = find_peak(programs, server, brief)[1] / peak_bytes
    late = errors([early])["DEADLINE_EXCEEDED"]
    found = {
        "Peak, in a closed loop": f"{peak_calls:,.0f} calls/s, {peak_bytes / 1e9:.2f} GB/s",
        "Offered": f"{offered:,.0f} calls/s, {offered / peak_calls:.1f}× the peak",
        "Goodput ÷ the peak, in calls and in bytes": f"{goodput[0]:.0%}, {goodput[1]:.0%}",
        "Peak afterwards ÷ the peak before, in bytes": f"{afterwards:.0%}",
        "Replies checked, and wrong": f"{calls:,.0f}, {total([*reports, early], 'wrong'):.0f}",
        "Refused with a limit's name": f"{failed['RESOURCE_EXHAUSTED']:,}",
        "Reset by gRPC's quota": f"{failed['RESET']:,}",
        "Calls given up early, and callers killed": f"{late:,}, {killed}",
        "Host budget": f"{BUDGET / MIB:,.0f} MiB",
    }
    for name, metric in MEMORY.items():
        if values := [sample[metric] / MIB for sample in samples if metric in sample]:
            fifth = max(len(values) // 5, 1)
            peaks = [
                f"{max(values[i : i + fifth]):,.0f}"
                for i in range(0, 5 * fifth, fifth)
                if i < len(values)
            ]
            found[f"{name} memory at most, in each fifth of the run"] = ", ".join(peaks) + " MiB"
    return found


def under_deadlines(programs: Path, server: Server, seconds: float) -> dict[str, str]:
    """Each call's deadline is 20 times the time that it takes alone."""

    def run(callers: int, rate: float, *flags: object) -> list[Report]:
        return [
            finish(one) for one in share_out(programs, server, PROCESSES, callers, rate, *flags)
        ]

    found = {}
    for name, flags in TIMED.items():
        work = [*flags, "--kind", "instance", *CHECKED]
        alone = load(programs, server, *work, "--seconds", 0.5, "--warmup", 0.2)["p50_seconds"]
        trials = [run(callers, 0, *work, "--seconds", seconds / 4) for callers in (4, 16)]
        peak = max(total(trial, "calls_per_second") for trial in trials)
        work += ["--timeout", 20 * alone, "--allow-errors", "--seconds", seconds]
        cells = []
        for times in (2, 10):
            reports = run(128, times * peak, *work)
            offered = (total(reports, "calls") + errors(reports).total()) / seconds / peak
            cells.append(
                f"{total(reports, 'calls_per_second') / peak:.0%} at {min(offered, times):.1f}×"
            )
        found[f"With deadlines, goodput for {name}"] = ", ".join(cells)
    return found


def growth(programs: Path) -> dict[str, str]:
    """Time and memory for each MiB, which stay level if they grow linearly."""
    found = {}
    with serve(programs / "normd", *FREE_PORTS) as server:
        idle = scrape(server)[MEMORY["Host"]]
        for mib in (16, 160):
            flags = [
                "--sample",
                f"{mib // 4}x64x16384",
                "--kind",
                "instance",
                "--seconds",
                0.5,
                "--warmup",
                0.3,
            ]
            seconds = load(programs, server, *flags)["p50_seconds"]
            grown = (scrape(server)[MEMORY["Host"]] - idle) / MIB
            found[f"One caller of {mib} MiB: time, and memory beyond idle, for each MiB"] = (
                f"{seconds / mib * 1e3:.2f} ms, {grown / mib:.2f} MiB"
            )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--out", type=Path, default=Path("docs/results"))
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--callers", type=int, default=256)
    parser.add_argument("server_flags", nargs="*", help="more flags for normd, after --")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    flags = [f"--{name}={value}" for name, value in LIMITS.items()]
    with serve(args.bin / "normd", *FREE_PORTS, *flags, *args.server_flags) as server:
        found = overload(args.bin, server, args.seconds, args.callers)
        found |= under_deadlines(args.bin, server, max(args.seconds / 30, 4))
        device = server.device()
    rows = [f"| {name} | {value} |" for name, value in (found | growth(args.bin)).items()]
    text = "\n".join(
        [f"# {args.seconds:g} seconds of overload on {device}\n", "| | |\n|---|--:|", *rows, ""]
    )
    (args.out / "soak.md").write_text(text)
    print(text)


if __name__ == "__main__":
    main()
