"""Times whole models with and without normd, and writes tables and a chart.

Each compiled variant has a process of its own, so that all compile side by side. Hosts drift, so
a model's variants then take turns many times, while every other process waits.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import host_time
import model_report
import torch
from model_report import Timing
from models import WORKLOADS
from variants import (
    BACKEND,
    EAGER,
    INDUCTOR,
    OPTIONS,
    PLAIN,
    Variant,
    release_memory,
    save_reference,
    work,
)


def groups_of(name: str, args: argparse.Namespace) -> list[list[Variant]]:
    """The variants that share each process."""
    layouts = (False, True) if len(WORKLOADS[name].shape) > 3 else (False,)
    eager = [Variant(way, last) for way in (EAGER, PLAIN) for last in layouts]
    eager += [Variant(OPTIONS, True)] * (True in layouts)
    if WORKLOADS[name].graphed:
        eager += [one._replace(graphed=True) for one in eager if one.way != PLAIN]
    groups = [] if args.only == "compiled" else [eager]
    if args.baseline and groups:
        accelerated = [one for one in eager if one.way != EAGER and not one.graphed]
        groups.append([one._replace(baseline=str(args.baseline)) for one in accelerated])
    if args.only != "eager":
        compiled = layouts if name in args.both_layouts else layouts[-1:]
        groups += [[Variant(way, last)] for way in (INDUCTOR, BACKEND) for last in compiled]
    return groups


def ask(pipe: Any, request: str) -> Any:
    pipe.send(request)
    return pipe.recv()


def is_ready(pipe: Any, deadline: float) -> bool:
    """A process that fails has printed why."""
    with contextlib.suppress(EOFError):
        return bool(pipe.poll(max(deadline - time.monotonic(), 0)) and pipe.recv())
    return False


def measure(names: list[str], folder: Path, args: argparse.Namespace) -> list[Timing]:
    """Variants that fail, or take too long to get ready, are left out."""
    context, started = multiprocessing.get_context("spawn"), []
    deadline = time.monotonic() + args.patience
    for name in names:
        for group in groups_of(name, args):
            pipe, theirs = context.Pipe()
            process = context.Process(target=work, args=(name, group, folder, theirs), daemon=True)
            process.start()
            theirs.close()
            started.append((name, group, pipe, process))
    for name in names:
        save_reference(name, folder)
    release_memory()
    workers = []
    for name, group, pipe, process in started:
        if is_ready(pipe, deadline):
            workers.append((name, group, pipe))
        else:
            process.kill()
    turns: dict[Any, list[list[float]]] = {pipe: [] for _, _, pipe in workers}
    for name in names:
        pipes = [pipe for own, _, pipe in workers if own == name]
        for pipe in pipes * args.turns:
            turns[pipe].append(ask(pipe, "turn"))
        for pipe in pipes:
            ask(pipe, "release")
    timings = []
    # The profiler slows a process for good, so it comes after all the turns.
    for pipe in turns:
        pipe.send("load the profiler")
    for pipe in turns:
        pipe.recv()
    for name, group, pipe in workers:
        # Other work on the host only ever adds time, so the first quartile stands for a variant.
        clocks = [sorted(times)[len(times) // 4] for times in zip(*turns[pipe], strict=True)]
        for found in zip(group, clocks, ask(pipe, "facts"), strict=True):
            timings.append(Timing(name, *found))
            print(name, *found, file=sys.stderr)
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--only", choices=["eager", "compiled"], help="leave the other variants out"
    )
    parser.add_argument(
        "--both-layouts",
        nargs="*",
        default=list(WORKLOADS),
        help="the models to compile in both layouts; the others are compiled channels-last",
    )
    parser.add_argument("--together", type=int, default=4, help="how many models get ready at once")
    parser.add_argument("--patience", type=float, default=3600, help="seconds for getting ready")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--baseline", type=Path, help="a folder with other builds of both packages")
    parser.add_argument("--out", type=Path, default=Path("docs/results/models.md"))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a GPU, and PyTorch finds none\n")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    timings = []
    for start in range(0, len(args.models), args.together):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            timings += measure(args.models[start : start + args.together], Path(folder), args)
    title = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    page = model_report.page(title, timings, [] if args.only == "compiled" else host_time.measure())
    args.out.write_text(page)
    model_report.draw(timings, args.out.with_suffix(".png"))
    print(page)
    if wrong := {one.model for one in timings if one.is_wrong}:
        parser.exit(1, f"normd's results are wrong for {', '.join(wrong)}\n")
    wanted = {(name, one) for name in args.models for own in groups_of(name, args) for one in own}
    if missing := wanted - {(one.model, one.variant) for one in timings}:
        parser.exit(1, f"these did not get ready: {missing}\n")


if __name__ == "__main__":
    main()
