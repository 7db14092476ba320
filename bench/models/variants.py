"""The ways to run a model, and the worker process that holds some of them."""

import contextlib
import copy
import gc
import importlib
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
import torch._functorch.config
from models import WORKLOADS, Workload
from torch import nn

T = TypeVar("T")

EAGER = "eager"
PLAIN = "accelerate"
OPTIONS = "accelerate with options"
INDUCTOR = "torch.compile"
BACKEND = "the back end"


class Variant(NamedTuple):
    way: str
    channels_last: bool = False
    #: The folder of another build of normd's packages, if it is to run in place of this one.
    baseline: str = ""
    graphed: bool = False


class Facts(NamedTuple):
    """What is measured once, after the clock."""

    gpu_milliseconds: float
    #: The most that a step takes, beyond the weights and the input.
    peak_bytes: int
    first_step_seconds: float
    #: Its distance from a run in float32, divided by eager PyTorch's.
    error: float


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def with_patience(run: Callable[[], T]) -> T:
    """Other processes get ready at the same time, and may have the memory for a moment."""
    try:
        for _ in range(60):
            with contextlib.suppress(torch.OutOfMemoryError):
                return run()
            release_memory()
            time.sleep(1)
        return run()
    finally:
        release_memory()


def _processor_seconds() -> float:
    """Unlike the clock, this leaves out the wait for a core while other variants compile."""
    used = os.times()
    return used.user + used.system + used.children_user + used.children_system


def _busy_milliseconds(run: Callable[[], object]) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    # A kernel may start before the last one has ended, and that time counts once.
    spans = [one.time_range for one in profile.events() if one.device_type.name == "CUDA"]
    busy = reached = 0.0
    for span in sorted(spans, key=lambda one: one.start):
        busy += max(span.end - max(span.start, reached), 0)
        reached = max(reached, span.end)
    return busy / 1e3


class Runner:
    """One variant of one model, with its input."""

    def __init__(
        self, work: Workload, base: nn.Module, variant: Variant, exact: bool = False
    ) -> None:
        self.work, self.variant, self.exact = work, variant, exact
        dtype = torch.float32 if work.trains or exact else torch.bfloat16
        self.model = copy.deepcopy(base).to("cuda", dtype).train(work.trains)
        torch.manual_seed(1)
        self.x = torch.randn(work.shape, device="cuda").bfloat16().to(dtype)
        if variant.channels_last:
            layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
            self.x = self.x.to(memory_format=layouts[self.x.dim()])
            for weight in self.model.parameters() if variant.way != OPTIONS else ():
                layout = layouts.get(weight.dim(), torch.preserve_format)
                weight.data = weight.data.to(memory_format=layout)
        self.call: Any = self.model
        if variant.way in (PLAIN, OPTIONS):
            options = variant.way == OPTIONS
            importlib.import_module("normd.torch").accelerate(self.model, options, options)
        elif variant.way != EAGER:
            backend = "normd" if variant.way == BACKEND else "inductor"
            self.call = torch.compile(self.model, backend=backend)
        self.dy: torch.Tensor | None = None
        self.first_step_seconds = 0.0
        self.timed: Callable[[], object] = self.step

    def step(self) -> torch.Tensor:
        if self.work.trains:
            self.model.zero_grad()
        with (
            torch.set_grad_enabled(self.work.trains),
            torch.autocast("cuda", torch.bfloat16, self.work.trains and not self.exact),
        ):
            y: torch.Tensor = self.call(self.x)
        if self.work.trains:
            if self.dy is None:
                torch.manual_seed(2)
                self.dy = torch.empty_like(y).copy_(torch.randn(y.shape, device="cuda").bfloat16())
            y.backward(self.dy)
        return y.detach()

    def warm_up(self) -> None:
        start = _processor_seconds()
        with_patience(self.step)
        self.first_step_seconds = _processor_seconds() - start
        if self.variant.graphed:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.step()
            self.timed = graph.replay

    def milliseconds(self) -> float:
        """One turn: a step to warm the allocator, and then three that are timed."""
        self.timed()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(3):
            self.timed()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / 3 * 1e3

    def results(self) -> list[torch.Tensor]:
        """The output and, in training, all the gradients."""
        y = self.step()
        gradients = [one.grad.flatten() for one in self.model.parameters() if one.grad is not None]
        return [y.float(), *([torch.cat(gradients)] if gradients else [])]

    def errors(self, exact: list[torch.Tensor]) -> torch.Tensor:
        pairs = zip(self.results(), exact, strict=True)
        return torch.stack([(actual - wanted).norm() / wanted.norm() for actual, wanted in pairs])

    def facts(self, exact: list[torch.Tensor], eager_errors: torch.Tensor) -> Facts:
        self.model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        busy = _busy_milliseconds(self.timed)
        peak = torch.cuda.max_memory_allocated() - before
        error = float((self.errors(exact) / eager_errors).max())
        return Facts(busy, peak, self.first_step_seconds, error)


def _build(name: str) -> nn.Module:
    torch.manual_seed(0)
    with torch.device("cuda"):
        return WORKLOADS[name].build().cpu()


def save_reference(name: str, folder: Path) -> None:
    """Saves the model's results in float32, and how far eager PyTorch is from those."""
    base = _build(name)
    exact, eager = (Runner(WORKLOADS[name], base, Variant(EAGER), one) for one in (True, False))
    results = with_patience(exact.results)
    torch.save((results, with_patience(lambda: eager.errors(results))), folder / name)


def work(name: str, variants: list[Variant], folder: Path, pipe: Any) -> None:
    """Gets ready, and then answers each request. The last is for its Facts."""
    sys.path[:0] = filter(None, [variants[0].baseline])
    torch.set_num_threads(1)
    # Otherwise a process would hold a step's activations while it compiles the backward pass.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = tempfile.mkdtemp(dir=folder)
    base = _build(name)
    runners = [Runner(WORKLOADS[name], base, variant) for variant in variants]
    for runner in runners:
        runner.warm_up()
    requests: dict[str, Callable[[], object]] = {
        "turn": lambda: [runner.milliseconds() for runner in runners],
        "release": release_memory,
        "load the profiler": lambda: _busy_milliseconds(lambda: None),
    }
    pipe.send("ready")
    while (request := pipe.recv()) != "facts":
        pipe.send(requests[request]())
    exact, eager_errors = torch.load(folder / name)
    facts = [runner.facts(exact, eager_errors) for runner in runners]
    runners.clear()
    release_memory()
    pipe.send(facts)
