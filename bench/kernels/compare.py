"""Times normd's kernels beside their peers in one run, and writes the table and the chart."""

import argparse
import csv
import functools
import io
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import cudnn_peers
import report
import torch
import torch_peers
import triton_peers
from layer import Layer, keep_freed_memory

HERE = Path(__file__).parent
LISTS = [HERE / "cases.csv", HERE / "model_cases.csv", HERE / "row_cases.csv"]
Row = dict[str, str]
#: Each gives the time of a forward or a backward pass, or None if it cannot run the layer.
Peers = dict[str, Callable[[Layer, bool], float | None]]
GPU_PEERS: Peers = {
    "eager": functools.partial(torch_peers.on_gpu, compiled=False),
    "compiled": functools.partial(torch_peers.on_gpu, compiled=True),
    "cudnn": cudnn_peers.persistent,
    "cudnn_graph": cudnn_peers.graph,
    **{name: functools.partial(triton_peers.on_gpu, name) for name in triton_peers.LIBRARIES},
}


def rows_from(lists: list[Path], *command: str | Path) -> list[Row]:
    """Runs the command on each case list, which is its last argument."""
    rows = []
    for path in lists:
        output = subprocess.run([*command, path], check=True, stdout=subprocess.PIPE, text=True)
        rows += [row | {"list": path.name} for row in csv.DictReader(io.StringIO(output.stdout))]
    return rows


def time_peers(rows: list[Row], all_ready: Any, turn: Any) -> list[Row]:
    """Runs in a process of its own. All compile side by side, and then take turns."""
    try:
        torch.set_num_threads(1)
        torch.cuda.set_stream(torch.cuda.Stream())
        for row in rows:
            torch_peers.warm_up(Layer.from_row(row))
            cudnn_peers.warm_up(Layer.from_row(row), row["pass"] == "backward")
            triton_peers.warm_up(Layer.from_row(row))
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        all_ready.wait()
        with turn:
            for row in rows:
                for name, measure in GPU_PEERS.items():
                    time = measure(Layer.from_row(row), row["pass"] == "backward")
                    row[f"{name}_us"] = "" if time is None else f"{time:.2f}"
                shown = (key for key in row if key in ("name", "pass") or key.endswith("_us"))
                print(*(row[key] for key in shown), file=sys.stderr)
            torch.cuda.empty_cache()
        return rows
    except BaseException:
        all_ready.abort()
        raise


def time_gpu_peers(rows: list[Row]) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    names = list(dict.fromkeys(row["name"] for row in rows))
    count = min(os.cpu_count() or 1, 16, len(names))
    shares = [[row for row in rows if row["name"] in names[i::count]] for i in range(count)]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        work = functools.partial(time_peers, all_ready=manager.Barrier(count), turn=manager.Lock())
        for share, timed in zip(shares, list(pool.map(work, shares)), strict=True):
            for row, times in zip(share, timed, strict=True):
                row |= times


def add_recorded_peers(rows: list[Row]) -> None:
    with (HERE / "recorded_peers.csv").open() as file:
        recorded = {(row["name"], row["pass"]): row for row in csv.DictReader(file)}
    for row in rows:
        row["apex_us"] = row["tensorrt_us"] = ""
        if old := recorded.get((row["name"], row["pass"])):
            scaled = float(old["peer_us"]) * float(row["copy_us"]) / float(old["copy_us"])
            row[f"{old['peer']}_us"] = f"{scaled:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bin", type=Path, required=True, help="where kernel_bench is")
    parser.add_argument("--cases", type=Path, nargs="+", default=LISTS)
    parser.add_argument("--out", type=Path, default=Path("docs/results"))
    parser.add_argument("--cpu", type=int, metavar="THREADS", help="time the CPU back end instead")
    args = parser.parse_args()
    args.out.mkdir(parents=True, exist_ok=True)
    if args.cpu:
        rows = rows_from(args.cases, args.bin / "cpu_bench", str(args.cpu))
        torch.set_num_threads(args.cpu)
        keep_freed_memory()
        for row in rows:
            time = torch_peers.on_cpu(Layer.from_row(row), row["pass"] == "backward")
            row["eager_us"] = f"{time:.1f}"
        page, title = "cpu", f"CPU, {args.cpu} threads, PyTorch {torch.__version__}"
    else:
        rows = rows_from(args.cases, args.bin / "kernel_bench", "--cases")
        time_gpu_peers(rows)
        add_recorded_peers(rows)
        versions = f"PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
        title = f"{torch.cuda.get_device_name()}, {versions}"
        model = next(word for word in title.split() if any(map(str.isdigit, word)))
        page = f"gpu-{model.strip(',').lower()}"
        report.draw(rows, args.out / f"{page}.png")
    table = report.table(rows, title)
    (args.out / f"{page}.md").write_text(table)
    print(table)


if __name__ == "__main__":
    main()
