"""Times normd's transports beside an echo server and a Python server, all with normctl bench."""

import argparse
import csv
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import torch
from large_calls import compare_large_calls
from load_rows import SHAPES, Bench, sample
from programs import FREE_PORTS, Report, Server, serve

HERE = Path(__file__).parent
MIXED = ["--workload", HERE / "small.json"]


def median_us(work: Callable[[], object]) -> float:
    times = []
    for _ in range(21):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def pinned_copy_us() -> float:
    host = torch.empty(64 << 20, dtype=torch.uint8).pin_memory()
    device = host.cuda()
    return median_us(lambda: host.copy_(device.copy_(host, non_blocking=True)))


def own_cpu_us(size: str) -> float:
    # With M_MMAP_MAX and M_TRIM_THRESHOLD so set, glibc gives each output memory that is already
    # touched. Page faults would otherwise be most of the time.
    for parameter, value in ((-4, 0), (-1, 1 << 30)):
        ctypes.CDLL(None).mallopt(parameter, value)
    x = torch.randn([int(n) for n in SHAPES[size].split("x")])
    torch.set_num_threads(1)
    return median_us(lambda: torch.nn.functional.group_norm(x, 4))


def kernel_us(programs: Path) -> float:
    with tempfile.NamedTemporaryFile("w") as cases:
        cases.write("name,kind,dtype,layout,shape,groups,activation\n")
        cases.write(f"large,group,float32,channels_first,{SHAPES['64 MiB']},4,\n")
        cases.flush()
        command = [str(programs / "kernel_bench"), "--passes", "forward", "--cases", cases.name]
        output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    return float(next(csv.DictReader(output.splitlines()))["normd_us"])


def ratio(a: Report, b: Report) -> str:
    return f"{a['calls_per_second'] / b['calls_per_second']:.2f}×"


def compare(
    bench: Bench, normd: Server, unbatched: Server, echo: Server, python: Server
) -> dict[str, str]:
    three = {"normd": normd, "echo": echo, "python": python}
    found = {}
    lone, lone_echo, _ = bench.run("4 KiB, 1 caller", [*sample("4 KiB")], **three)
    echo_us = lone_echo["p50_seconds"] * 1e6
    found["4 KiB, 1 caller: p50 minus the echo's"] = (
        f"{lone['p50_seconds'] * 1e6 - echo_us:+.0f} µs"
    )
    many, *others = bench.run("4 KiB mixed, 32 callers", [*MIXED, "--callers", 32], **three)
    found["4 KiB mixed, 32 callers: rate ÷ the echo's, and ÷ Python's"] = ", ".join(
        ratio(many, other) for other in others
    )
    flags = [*MIXED, "--transport", "stream", "--callers", 4, "--depth", 64]
    stream, off = bench.run("4 KiB mixed, 4 streams of 64", flags, normd=normd, unbatched=unbatched)
    found["4 KiB on streams: rate ÷ unary's, and ÷ that with batching off"] = (
        f"{ratio(stream, many)}, {ratio(stream, off)}"
    )
    bulk, *others = bench.run("16 MiB, 4 callers", [*sample("16 MiB"), "--callers", 4], **three)
    found["16 MiB, 4 callers: rate ÷ the echo's, and ÷ Python's"] = ", ".join(
        ratio(bulk, other) for other in others
    )

    gpu = torch.cuda.is_available()
    p50 = {}
    for transport in ["unary", "shm", "handle"] + ["cuda-ipc"] * gpu:
        flags = [*sample("64 MiB"), "--transport", transport]
        (report,) = bench.run(f"64 MiB, 1 caller, {transport}", flags, normd=normd)
        p50[transport] = report["p50_seconds"] * 1e6
    if gpu:
        copy, kernel = pinned_copy_us(), kernel_us(bench.programs)
        found[f"64 MiB in shared memory: p50 ÷ pinned copies in and out ({copy:,.0f} µs)"] = (
            f"{p50['shm'] / copy:.2f}×"
        )
        found[
            f"64 MiB by CUDA IPC, by handle: p50 minus a small echo and the {kernel:.0f} µs kernel"
        ] = ", ".join(
            f"{p50[transport] - kernel - echo_us:+.0f} µs" for transport in ("cuda-ipc", "handle")
        )
    found["4 KiB beside 64 MiB calls, unary and in shared memory: p99 ÷ p99 alone"] = ", ".join(
        f"{bench.p99_beside(normd, transport) / lone['p99_seconds']:.1f}×"
        for transport in ("unary", "shm")
    )
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, default=Path("build/bin"))
    parser.add_argument("--out", type=Path, default=Path("docs/results"))
    parser.add_argument("--seconds", type=float, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    bench = Bench(args.bin, args.seconds, args.repeats)
    command = [
        args.bin / "normd",
        *FREE_PORTS,
        "--allow-shared-memory",
        "/dev/shm/normd-",
        "--allow-cuda-ipc",
    ]
    python = [sys.executable, HERE / "python_server.py", args.bin / "../proto/normd.binpb"]
    with ExitStack() as stack:
        commands = [command, [*command, "--max-batch-size", 1], [args.bin / "echo_server"], python]
        servers = [stack.enter_context(serve(*one)) for one in commands]
        found = compare(bench, *servers)
        before, start = servers[0].cpu_seconds(), time.monotonic()
        own_us = {size: own_cpu_us(size) for size in ("4 KiB", "16 MiB", "64 MiB")}
        time.sleep(8 * args.seconds)
        idle = (servers[0].cpu_seconds() - before) / (time.monotonic() - start)
        found["Idle: share of a core"] = f"{idle:.2%}"
    large = compare_large_calls(bench, own_us["64 MiB"] / 1e6)
    own = ", ".join(f"{time:,.0f} µs for {size}" for size, time in own_us.items())
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    lines = [
        f"# The service on {device}, with {len(os.sched_getaffinity(0))} cores\n",
        "| Comparison | Measured |\n|---|--:|",
        *(f"| {name} | {value} |" for name, value in found.items()),
        "",
        *large,
        "\n| Work | Server | Calls a second | GB/s of x | p50, µs | p99, µs | Mean batch |",
        "|---|---|--:|--:|--:|--:|--:|",
        *bench.rows,
        f"\nWith no server, PyTorch on one of this machine's cores takes {own}.\n",
    ]
    name = "service.md" if torch.cuda.is_available() else "service-cpu.md"
    (args.out / name).write_text("\n".join(lines))
    print("\n".join(lines))


if __name__ == "__main__":
    main()
