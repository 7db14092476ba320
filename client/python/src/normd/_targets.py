"""Writes a call's outputs into the caller's arrays, for Client and Local alike."""

import contextlib
import itertools
import os
import sys
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from typing import Any, NamedTuple

import numpy as np

from ._arrays import View, borrow, is_tensor, span
from ._kernels import CPU
from ._tensors import DTYPES, Array, Shape

#: The outputs that have the shape of x, and so take `output_strides`.
FULL_OUTPUTS = ("y", "sum", "dx", "dresidual")
RUNNING = ("running_mean", "running_variance")


class Range(NamedTuple):
    """The addresses that an array's elements lie between."""

    device: int
    begin: int
    end: int

    def meets(self, other: "Range") -> bool:
        return self.device == other.device and self.begin < other.end and other.begin < self.end


def range_of(memory: Array | View) -> Range:
    if isinstance(memory, View):
        return Range(memory.device, memory.address, memory.address + span(memory.layout))
    reaches = [(n - 1) * stride for n, stride in zip(memory.shape, memory.strides, strict=True)]
    begin = memory.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return Range(CPU, begin, begin + (memory.size and sum(map(abs, reaches)) + memory.itemsize))


def _repeats_memory(shape: Shape, strides: Shape, element: int) -> bool:
    covered = element
    for stride, extent in sorted(zip(map(abs, strides), shape, strict=True)):
        if extent > 1 and stride < covered:
            return 0 not in shape
        covered += stride * (extent - 1)
    return False


class Target:
    """An array that is to get an output. Whatever would stop the write is found here, before it."""

    def __init__(self, given: Any, name: str, stream: int = 0) -> None:
        if not hasattr(given, "__dlpack__"):
            raise TypeError(f"{name} goes into a {type(given).__name__}; expected an array")
        self.given, self._name = given, name
        self.memory, writable, self._copy = borrow(given, name, stream)
        if not writable:
            raise ValueError(
                f"the array for {name} is read-only; expected one to write to, or a call of "
                "forward, which returns new arrays"
            )
        if isinstance(self.memory, View):
            self.dtype, self.shape, strides = self.memory.layout
            element = 1
        else:
            self.dtype, self.shape = self.memory.dtype.name, self.memory.shape
            strides, element = self.memory.strides, self.memory.itemsize
        if name not in FULL_OUTPUTS and self.dtype not in [one.name for one in DTYPES[:-1]]:
            raise TypeError(f"the array for {name} is {self.dtype}; expected floats")
        if _repeats_memory(self.shape, strides, element):
            raise ValueError(f"the array for {name} has elements that share their memory")

    @property
    def is_own_memory(self) -> bool:
        """Whether a write to `memory` is one to the array. It must be followed by `mark`."""
        return self._copy is None

    def check(self, dtype: str, shape: Shape) -> None:
        """A small output may change its float type, and its axes of extent 1."""
        if self._name in FULL_OUTPUTS:
            fits = (self.dtype, self.shape) == (dtype, shape)
        else:
            fits = [n for n in self.shape if n != 1] == [n for n in shape if n != 1]
        if not fits:
            raise ValueError(
                f"out for {self._name} is {self.dtype} {self.shape}; expected {dtype} {shape}"
            )

    def mark(self) -> None:
        """Lets autograd see that a tensor which it has saved has changed."""
        if is_tensor(self.given):
            sys.modules["torch"].autograd.graph.increment_version(self.given)

    def write(self, output: Any) -> None:
        """`output` is a NumPy array or, on a GPU, an array of the target's own library."""
        if not isinstance(self.memory, View):
            self.memory[...] = output.reshape(self.shape)
            if self.is_own_memory:
                return self.mark()
            output = self._copy
        array = self.given.detach() if is_tensor(self.given) else self.given
        array[...] = output.reshape(self.shape)


def check_apart(targets: Mapping[str, Target]) -> None:
    for (name, one), (other_name, other) in itertools.combinations(targets.items(), 2):
        if isinstance(one.memory, View) or isinstance(other.memory, View):
            # Views on a GPU may interleave, so only a common start shows an overlap.
            first, second = range_of(one.memory), range_of(other.memory)
            shared = first.meets(second) and first.begin == second.begin
        else:
            shared = np.shares_memory(one.memory, other.memory)
        if shared:
            raise ValueError(f"the arrays for {name} and {other_name} share their memory")


def check_outputs(targets: Mapping[str, Target], outputs: Mapping[str, tuple[str, Shape]]) -> None:
    """`outputs` has the type and shape of each that the call gives."""
    for name, target in targets.items():
        if name not in outputs:
            raise ValueError(f"out names {name}; this call gives only {', '.join(outputs)}")
        target.check(*outputs[name])


class _Turns:
    """Has the calls that update one running pair take turns, so that no update is lost."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._claims: dict[Future[None], list[Range]] = {}

    @contextlib.contextmanager
    def claim(self, targets: Mapping[str, Target]) -> Iterator[list[Future[None]]]:
        """Gives the earlier turns, which must end before the running pair is read."""
        ranges = [range_of(targets[name].memory) for name in RUNNING if name in targets]
        if not ranges:
            yield []
            return
        own: Future[None] = Future()
        own.set_running_or_notify_cancel()
        try:
            with self._lock:
                earlier = [
                    turn
                    for turn, theirs in self._claims.items()
                    if any(a.meets(b) for a in ranges for b in theirs)
                ]
                self._claims[own] = ranges
            yield earlier
        finally:
            with self._lock:
                self._claims.pop(own, None)
            own.set_result(None)

    @contextlib.contextmanager
    def take(self, targets: Mapping[str, Target]) -> Iterator[None]:
        with self.claim(targets) as earlier:
            for turn in earlier:
                turn.result()
            yield


TURNS = _Turns()
os.register_at_fork(after_in_child=TURNS.reset)
