"""Times whole models with and without normd by the wall clock, and writes a table and a chart."""

import argparse
import copy
import gc
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import model_report
import normd.torch
import torch
import torch._functorch.config
from model_report import COMPILED, EAGER, NORMD, NORMD_COMPILED, NORMD_PLAIN, Timing
from models import WORKLOADS, Workload
from torch import nn


@dataclass(frozen=True)
class Variant:
    name: str
    channels_last: bool = False
    accelerated: bool = False
    compiled: bool = False


UNCOMPILED = [
    Variant(EAGER),
    Variant(EAGER, channels_last=True),
    Variant(NORMD_PLAIN, accelerated=True),
    Variant(NORMD, channels_last=True, accelerated=True),
]
COMPILED_VARIANTS = [
    Variant(COMPILED, compiled=True),
    Variant(COMPILED, channels_last=True, compiled=True),
    Variant(NORMD_COMPILED, channels_last=True, accelerated=True, compiled=True),
]


class Runner:
    """One variant of one model, with its input."""

    def __init__(
        self, work: Workload, base: nn.Module, variant: Variant, exact: bool = False
    ) -> None:
        self.work, self.variant, self.exact = work, variant, exact
        dtype = torch.float32 if work.trains or exact else torch.float16
        self.model = copy.deepcopy(base).to(dtype).train(work.trains)
        torch.manual_seed(1)
        self.x = torch.randn(work.shape, device="cuda").half().to(dtype)
        if variant.channels_last:
            layout = torch.channels_last if self.x.dim() == 4 else torch.channels_last_3d
            self.x = self.x.to(memory_format=layout)
            if not variant.accelerated:
                self.model.to(memory_format=layout)
        if variant.accelerated:
            options = variant.channels_last
            normd.torch.accelerate(self.model, keep_dtype=options, channels_last=options)
        self.call: Any = torch.compile(self.model) if variant.compiled else self.model
        self.dy: torch.Tensor | None = None

    def step(self) -> torch.Tensor:
        if not self.work.trains:
            with torch.no_grad():
                y: torch.Tensor = self.call(self.x)
            return y
        self.model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, enabled=not self.exact):
            y = self.call(self.x)
        if self.dy is None:
            torch.manual_seed(2)
            self.dy = torch.empty_like(y).copy_(torch.randn(y.shape, device="cuda").bfloat16())
        y.backward(self.dy)
        output: torch.Tensor = y.detach()
        return output

    def results(self) -> list[torch.Tensor]:
        """The output and, in training, all the gradients."""
        y = self.step()
        gradients = [one.grad.flatten() for one in self.model.parameters() if one.grad is not None]
        return [y.float(), *([torch.cat(gradients)] if gradients else [])]


def milliseconds(step: Callable[[], object]) -> float:
    """The median of five runs of three steps."""
    times = []
    for _ in range(6):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(3):
            step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) / 3 * 1e3)
    return statistics.median(times[1:])


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def warm_up(runner: Runner) -> None:
    """Other processes warm up at the same time, and may have the memory for a moment."""
    for attempts_left in reversed(range(60)):
        try:
            runner.step()
            return
        except torch.OutOfMemoryError:
            if not attempts_left:
                raise
        finally:
            runner.model.zero_grad()
            release_memory()
        time.sleep(1)


def measure(name: str, runner: Runner) -> list[Timing]:
    variant = runner.variant
    runner.step()
    runner.model.zero_grad()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    elapsed = milliseconds(runner.step)
    peak = torch.cuda.max_memory_allocated() - before
    timings = [Timing(name, variant.name, variant.channels_last, elapsed, peak)]
    if runner.work.graphed and not variant.compiled:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            runner.step()
        elapsed = milliseconds(graph.replay)
        timings.append(
            Timing(f"{name} in a CUDA graph", variant.name, variant.channels_last, elapsed, peak)
        )
    runner.model.zero_grad()
    release_memory()
    return timings


def check(name: str, base: nn.Module, runners: list[Runner]) -> None:
    """Against float32, normd may be no further off than PyTorch's own 16-bit run."""
    exact = Runner(runners[0].work, base, Variant(EAGER), exact=True).results()

    def errors(runner: Runner) -> list[float]:
        pairs = zip(runner.results(), exact, strict=True)
        return [float((actual - expected).norm() / expected.norm()) for actual, expected in pairs]

    theirs = errors(runners[0])
    for runner in runners:
        if runner.variant.accelerated:
            ours = errors(runner)
            print(
                f"{name}, {runner.variant.name}: errors {ours}, PyTorch {theirs}", file=sys.stderr
            )
            if not all(own <= 1.5 * other for own, other in zip(ours, theirs, strict=True)):
                raise AssertionError(f"{name}: normd's outputs or gradients are wrong")


def work_on(name: str, variants: list[Variant], all_ready: Any, turn: Any, results: Any) -> None:
    """Runs in a process of its own. All get ready side by side, and then take turns."""
    try:
        torch.set_num_threads(1)
        # Otherwise a process would hold a step's activations while it compiles the backward pass.
        torch._functorch.config.force_non_lazy_backward_lowering = True
        torch.manual_seed(0)
        with torch.device("cuda"):
            base = WORKLOADS[name].build()
        runners = [Runner(WORKLOADS[name], base, variant) for variant in variants]
        for runner in runners:
            warm_up(runner)
        print(f"{name}, {variants[0].name}: ready", file=sys.stderr)
        all_ready.wait()
        with turn:
            timings = [timing for runner in runners for timing in measure(name, runner)]
            print(*timings, sep="\n", file=sys.stderr)
            if len(runners) > 1:
                check(name, base, runners)
            del runners, base
            release_memory()
        results.put(timings)
        # A process that exits would disturb those that are still being timed.
        all_ready.wait()
    except BaseException:
        all_ready.abort()
        results.put(None)
        raise


def host_microseconds() -> list[tuple[str, float, float]]:
    """For each layer, the host's time for one small call of torch.nn's and of ours."""
    x = torch.randn(2, 64, 8, 64, device="cuda", dtype=torch.float16)
    layers = [
        nn.BatchNorm2d(64),
        nn.GroupNorm(8, 64),
        nn.InstanceNorm2d(64),
        nn.LayerNorm(64),
        nn.RMSNorm(64),
    ]

    @torch.no_grad()
    def each_call(layer: nn.Module) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            layer(x)
        return (time.perf_counter() - start) / 200 * 1e6

    rows = []
    for theirs in layers:
        ours = copy.deepcopy(theirs.cuda().half().eval())
        normd.torch.accelerate(ours)
        times = zip(*((each_call(theirs), each_call(ours)) for _ in range(21)), strict=True)
        theirs_time, our_time = map(statistics.median, times)
        rows.append((type(theirs).__name__, theirs_time, our_time))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument("--out", type=Path, default=Path("docs/results"))
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.exit(1, "this benchmark needs a GPU, and PyTorch finds none\n")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "2")
    groups = [UNCOMPILED] + [[one] for one in COMPILED_VARIANTS if not args.no_compile]
    jobs = [(name, variants) for name in args.models for variants in groups]
    context = multiprocessing.get_context("spawn")
    shared = (context.Barrier(len(jobs)), context.Lock(), context.Queue())
    processes = [context.Process(target=work_on, args=(*job, *shared)) for job in jobs]
    for process in processes:
        process.start()
    results = [shared[2].get() for _ in jobs]
    for process in processes:
        process.join()
    if None in results:
        parser.exit(1, "a model failed; see above\n")
    timings = [timing for result in results for timing in result]
    timings.sort(key=lambda one: [one.model.startswith(name) for name in args.models].index(True))
    title = f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}"
    table = model_report.table(title, timings, host_microseconds())
    args.out.mkdir(parents=True, exist_ok=True)
    (args.out / "models.md").write_text(table)
    model_report.draw(timings, args.out / "models.png")
    print(table)


if __name__ == "__main__":
    main()
