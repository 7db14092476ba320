"""A benchmark case as tensors, and the two ways of timing a call on them."""

import ctypes
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

Call = Callable[[], object]


@dataclass(frozen=True)
class Layer:
    """A row of a case list. docs/performance.md explains its columns."""

    kind: str
    dtype: torch.dtype
    channels_last: bool
    shape: tuple[int, ...]
    groups: int
    activation: str
    variant: str
    #: Whether a tensor is added before the norm, and the sum is an output too.
    skip: bool

    @staticmethod
    def from_row(row: dict[str, str]) -> "Layer":
        return Layer(
            row["kind"],
            getattr(torch, row["dtype"]),
            row["layout"] == "channels_last",
            tuple(int(extent) for extent in row["shape"].split("x")),
            int(row["groups"] or 0),
            row["activation"],
            row["variant"].removesuffix("+skip"),
            row["variant"].endswith("+skip"),
        )

    @property
    def reduces_last_axis(self) -> bool:
        return self.kind in ("layer", "rms") and self.variant != "over_c"

    def random(self, device: str) -> torch.Tensor:
        if self.variant == "qk":
            fused = (*self.shape[:2], 3, *self.shape[2:])
            return torch.randn(fused, dtype=self.dtype, device=device)[:, :, 0]
        if not self.channels_last or self.reduces_last_axis:
            return torch.randn(self.shape, dtype=self.dtype, device=device)
        stored = (self.shape[0], *self.shape[2:], self.shape[1])
        return torch.randn(stored, dtype=self.dtype, device=device).movedim(-1, 1)

    def sets(self, backward: bool) -> int:
        """How many inputs to rotate over, as in rig.cc."""
        size = math.prod(self.shape) * self.dtype.itemsize * (2 if backward else 1)
        return int(min(max(math.ceil(300e6 / size), 3), 200))


@functools.cache
def _spacer() -> tuple[Call, float]:
    """The one-element kernel that runs before every call, and its own time."""
    call = functools.partial(torch.zeros(1, device="cuda").add_, 1)
    return call, _time_in_graph([call] * 200, lambda: None)


def time_gpu(calls: Sequence[Call]) -> float:
    """The median microseconds of one call in a replayed graph, on the current stream."""
    spacer, spacer_time = _spacer()
    return _time_in_graph(calls, spacer) - spacer_time


def _time_in_graph(calls: Sequence[Call], before: Call) -> float:
    for call in calls[:3]:
        call()
    rounds = math.ceil(12 / len(calls))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        for _ in range(rounds):
            # Holding a round's results gives each call its own output memory.
            results = [(before(), call()) for call in calls]
            del results
    times = []
    for _ in range(9):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / (rounds * len(calls)))
    return float(statistics.median(times))


def keep_freed_memory() -> None:
    """Makes glibc reuse large blocks, so that a peer's time is not mostly page faults."""
    trim_threshold, mmap_max = -1, -4  # From malloc.h.
    mallopt = ctypes.CDLL(None).mallopt
    if not (mallopt(trim_threshold, 2**31 - 1) and mallopt(mmap_max, 0)):
        raise OSError("the C library refused mallopt")


def time_cpu(call: Call) -> float:
    """The median microseconds, as cpu_bench.cc takes it."""
    times = []
    for _ in range(9):
        start = time.perf_counter()
        call()
        times.append((time.perf_counter() - start) * 1e6)
    return statistics.median(times)
