"""Runs calls in this process."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ._arrays import (
    View,
    as_lengths,
    as_shard,
    as_values,
    borrow,
    is_packed,
    on_host,
    packed,
    view_of,
)
from ._calls import Norm, Result
from ._errors import InvalidArgumentError
from ._kernels import CPU, Layout, device_name, kernels
from ._libraries import Library, download, library_of
from ._operations import Operations
from ._targets import FULL_OUTPUTS, RUNNING, TURNS, Target, check_apart, check_outputs, range_of
from ._tensors import DTYPES, Handle, InRegion, type_number

_SHARDS = {"ComputeMoments": "moments", "ComputeGradientSums": "gradient_sums"}
_DEFAULT_MOMENTUM = 0.1


def merge_shards(name: str, shards: Sequence[Any]) -> Any:
    """Merges several "moments" or "gradient_sums" into one that stands for them all.

    They are arrays of one library, such as NumPy or PyTorch.
    """
    if name not in _SHARDS.values() or len({tuple(shard.shape) for shard in shards}) != 1:
        raise ValueError(
            f"cannot merge these {name}; expected moments or gradient_sums from ranks that agree "
            "in C, and for group and instance norm in N and groups"
        )
    # This copy is row-major, whatever the first shard is.
    total = shards[0].reshape(-1).reshape(-1, 3) + 0
    for shard in shards[1:]:
        count = total[:, 0] + shard[:, 0]
        if name == "moments":
            gap = shard[:, 1] - total[:, 1]
            step = gap * (shard[:, 0] / count.clip(1))
            total[:, 2] += shard[:, 2] + gap * step * total[:, 0]
            total[:, 1] += step
        else:
            total[:, 1:] += shard[:, 1:]
        total[:, 0] = count
    return total


class _Settings(NamedTuple):
    """All that a plan depends on, apart from the layouts of the call's arrays."""

    library: Library
    method: str
    #: The fields of the Norm, without its momentum.
    norm: tuple[tuple[str, object], ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: The name, type, shape and class of each array that is to get an output.
    targets: tuple[tuple[object, ...], ...]
    quant_scale: float
    in_place: bool
    threads: int | None
    shared_gpu: bool


def _steps(layout: Layout) -> list[object]:
    return [layout[0], *(step for step in zip(*layout[1:], strict=True) if step[0] != 1)]


def _plan(targets: Mapping[str, Target], settings: _Settings, *views: View | None) -> Any:
    """The views are those of the inputs, and then of each target that the kernels may write."""
    library, count = settings.library, len(settings.inputs)
    inputs = {name: view.layout for name, view in zip(settings.inputs, views, strict=False) if view}
    places = zip(targets, enumerate(views[count:], count), strict=True)
    direct = {name: (index, view.layout) for name, (index, view) in places if view}
    full = next((direct[name][1] for name in FULL_OUTPUTS if name in direct), None)
    # On the host, the outputs must have the layout that a server would give them.
    strides = full[2] if full and full[1] == inputs["x"][1] and library.device != CPU else ()
    plan, outputs, workspace_bytes = kernels().plan(
        library.device,
        settings.method,
        dict(settings.norm),
        list(inputs.items()),
        settings.outputs,
        strides,
        settings.quant_scale,
        settings.in_place,
        settings.shared_gpu,
    )
    updated = {name: inputs[name] for name in RUNNING if settings.in_place}
    check_outputs(targets, {name: layout[:2] for name, layout in (*outputs, *updated.items())})
    sources: list[object] = []
    for name, layout in outputs:
        if name in direct and _steps(direct[name][1]) == _steps(layout):
            sources.append(direct[name][0])
        elif name in targets and library.device != CPU and not library.tracks(targets[name].given):
            raise ValueError(f"out for {name} needs a copy; expected an array of the library of x")
        else:
            sources.append(functools.partial(library.empty, layout))
    workspace = ("float64", (-(-workspace_bytes // 8),), (1,))
    sources.append(functools.partial(library.empty, workspace))

    def threads() -> int:
        return settings.threads or len(os.sched_getaffinity(0))

    resource = threads if library.device == CPU else library.stream
    return plan, tuple(sources), resource, [name for name, _ in outputs]


class _Inputs:
    """A call's inputs, as the kernels take them."""

    def __init__(self, library: Library, norm: Norm, given: Mapping[str, Any]) -> None:
        self._library, self._stream = library, library.stream()
        self.views: dict[str, View] = {}
        #: Whether some array's library might reuse its memory before the kernels have run.
        self.untracked = False
        for name, value in given.items():
            if name == "lengths":
                value = self._lengths(value, norm)
            elif name in _SHARDS.values():
                value = self._merged(name, value)
            self.views[name] = self._view(value, name)

    def _view(self, value: Any, name: str) -> View:
        if isinstance(value, Handle | InRegion):
            raise TypeError(f"{name} is a {type(value).__name__}, which needs a server")
        memory = borrow(value, name, self._stream).memory
        if not isinstance(memory, View):
            memory = view_of(packed(memory if name == "lengths" else as_values(memory, name)))
        elif name != "lengths":
            type_number(np.dtype(memory.layout[0]), name)
        self.place(value, memory.device, name)
        return memory

    def place(self, array: Any, device: int, name: str) -> None:
        if device != self._library.device:
            raise ValueError(
                f"{name} is on {device_name(device)}; expected the device of x, "
                f"{device_name(self._library.device)}"
            )
        self.untracked |= device != CPU and not self._library.tracks(array)

    def _stays_on_gpu(self, value: Any) -> bool:
        """Reading such an array would mean a wait."""
        return self._library.tracks(value) and library_of(value).device != CPU

    def _read(self, value: Any, name: str) -> Any:
        memory = borrow(value, name).memory
        return download(memory) if isinstance(memory, View) else memory

    def _from_host(self, array: Any) -> Any:
        return array if self._library.device == CPU else self._library.upload(array)

    def _lengths(self, value: Any, norm: Norm) -> Any:
        if self._stays_on_gpu(value):
            if "int" not in str(value.dtype):
                raise TypeError(f"lengths is {value.dtype}; expected whole numbers")
            return self._library.dense_int64(value)
        lengths, shape = as_lengths(self._read(value, "lengths")), self.views["x"].layout[1]
        # The CPU's kernels check these themselves.
        if self._library.device != CPU and len(shape) >= 3:
            extent = shape[1 if norm.layout == "channels_last" else 2]
            for sample in np.flatnonzero((lengths < 0) | (lengths > extent)):
                raise InvalidArgumentError(
                    "INVALID_ARGUMENT",
                    f"lengths[{sample}] is {lengths[sample]}; expected 0 to {extent}, the extent "
                    "of the first spatial axis of x",
                )
        return self._from_host(lengths)

    def _merged(self, name: str, shards: Sequence[Any]) -> Any:
        if len(shards) == 0:
            raise ValueError(f"{name} is empty; expected an entry for each rank")
        stay = all(map(self._stays_on_gpu, shards))
        if not stay:
            shards = [as_shard(self._read(shard, name), name) for shard in shards]
        return merge_shards(name, shards) if stay else self._from_host(merge_shards(name, shards))

    def updates_in_place(self, targets: Mapping[str, Target]) -> bool:
        """On the host, the pair is written last, so that a call which is stopped leaves it."""
        return self._library.device != CPU and all(
            name in targets
            and name in self.views
            and targets[name].is_own_memory
            and targets[name].memory[:3] == self.views[name][:3]
            for name in RUNNING
        )

    def direct_view(self, target: Target) -> View | None:
        """None if the kernels cannot write to the target where it is."""
        memory = target.memory
        if not isinstance(memory, View):
            if not is_packed(memory) or memory.dtype not in DTYPES:
                return None
            memory = view_of(memory)
        apart = not any(range_of(memory).meets(range_of(view)) for view in self.views.values())
        return memory if target.is_own_memory and apart else None


class Local(Operations[Any, Result]):
    """Runs normd's kernels in this process, with the calls of a Client. Thread-safe.

    It takes NumPy arrays and any DLPack array, and gives arrays of the same library as x. On a GPU,
    calls on PyTorch's and CuPy's arrays go onto their current stream, and return at once.

    `threads` is for the CPU, and defaults to all the cores that the process may use. Set
    `shared_gpu` if other streams run long kernels, so that no call waits for the whole GPU.
    """

    def __init__(self, *, threads: int | None = None, shared_gpu: bool = False) -> None:
        kernels()
        if threads is not None and not 1 <= threads <= 4096:
            raise ValueError(f"threads is {threads}; expected 1 to 4096")
        self._threads = threads
        self._shared_gpu = shared_gpu
        self._key = "local, shared" if shared_gpu else "local"

    def close(self) -> None:
        """There is nothing to release. This lets it stand in for a Client."""

    def __enter__(self) -> "Local":
        return self

    def __exit__(self, *_error: object) -> None:
        self.close()

    def __deepcopy__(self, _memo: object) -> "Local":
        return self

    def _describe(self, x: Any, name: str = "x") -> tuple[Sequence[int], str]:
        memory = borrow(x, name).memory
        if isinstance(memory, View):
            return memory.layout[1], memory.layout[0]
        return memory.shape, as_values(memory, name).dtype.name

    def _call(
        self, method: str, norm: Norm, arguments: dict[str, Any], pick: Callable[[Result], object]
    ) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        if remote := [name for name in ("sync", "keep") if given.pop(name, None)]:
            raise TypeError(f"Local takes no {remote[0]}, which needs a server")
        # These two have no effect here, so that a program runs with or without a server.
        given.pop("timeout", None)
        given.pop("request_id", None)
        library, out = library_of(given["x"]), given.pop("out", {})
        targets = {name: Target(array, name, library.stream()) for name, array in out.items()}
        check_apart(targets)
        with TURNS.take(targets):
            arrays = self._run(library, method, norm, given, targets)
        if method in _SHARDS:
            arrays = {_SHARDS[method]: arrays["shard"]}
        return pick(Result(arrays, {}, None))

    def _run(
        self,
        library: Library,
        method: str,
        norm: Norm,
        given: dict[str, Any],
        targets: dict[str, Target],
    ) -> dict[str, Any]:
        wanted = ("shard",) if method in _SHARDS else tuple(given.pop("outputs", ()))
        quant_scale = float(given.pop("quant_scale", 0))
        inputs = _Inputs(library, norm, given)
        for name, target in targets.items():
            inputs.place(target.given, range_of(target.memory).device, name)
        updates = norm.mode == "training" and set(RUNNING) <= set(wanted or RUNNING)
        settings = _Settings(
            library,
            method,
            tuple(field for field in vars(norm).items() if field[0] != "momentum"),
            tuple(inputs.views),
            wanted,
            tuple((name, one.dtype, one.shape, type(one.given)) for name, one in targets.items()),
            quant_scale,
            updates and inputs.updates_in_place(targets),
            self._threads,
            self._shared_gpu,
        )
        views = (*inputs.views.values(), *map(inputs.direct_view, targets.values()))
        momentum = _DEFAULT_MOMENTUM if norm.momentum is None else norm.momentum
        try:
            names, *made = kernels().call(
                functools.partial(_plan, targets), settings, momentum, *views
            )
        except ValueError as error:
            raise InvalidArgumentError("INVALID_ARGUMENT", str(error)) from None
        if inputs.untracked:
            kernels().wait(library.device, library.stream())
        arrays = {name: view.owner for name, view in zip(names, made, strict=False) if view}
        results = {
            name: library.present(arrays[name], given["x"]) for name in arrays.keys() - targets
        }
        for name, target in targets.items():
            if name not in arrays:
                target.mark()
            else:
                target.write(arrays[name] if library.device != CPU else on_host(arrays[name], name))
            results[name] = target.given
        return {name: results[name] for name in (*names, *targets)}
