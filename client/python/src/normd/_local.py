"""Runs calls in this process."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ._arrays import Library, View, library_of
from ._calls import FULL_OUTPUTS, Norm, Result
from ._errors import InvalidArgumentError
from ._kernels import CPU, Layout, device_name, kernels
from ._operations import Operations
from ._tensors import as_input, as_lengths

_RUNNING = ("running_mean", "running_variance")
_SHARDS = {"ComputeMoments": "moments", "ComputeGradientSums": "gradient_sums"}


@functools.lru_cache(1024)
def _plan(device: int, method: str, norm: Norm, *rest: Any) -> Any:
    try:
        return kernels().plan(device, method, vars(norm), *rest)
    except ValueError as error:
        raise InvalidArgumentError("INVALID_ARGUMENT", str(error)) from None


def merge_shards(name: str, shards: Sequence[Any]) -> Any:
    """Merges all ranks' "moments" or "gradient_sums", with operators that every library has."""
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
        dtype, shape, _ = library_of(x).view(as_input(x, name), name).layout
        return shape, dtype

    def _call(
        self, method: str, norm: Norm, arguments: dict[str, Any], pick: Callable[[Result], object]
    ) -> Any:
        given = {name: value for name, value in arguments.items() if value is not None}
        if remote := [name for name in ("sync", "keep") if given.pop(name, None)]:
            raise TypeError(f"Local takes no {remote[0]}, which needs a server")
        # These two have no effect here, so that a program runs with or without a server.
        given.pop("timeout", None)
        given.pop("request_id", None)
        targets = given.pop("out", {})
        wanted = ("shard",) if method in _SHARDS else tuple(given.pop("outputs", ()))
        quant_scale = given.pop("quant_scale", 0)
        for name in given.keys() & _SHARDS.values():
            given[name] = merge_shards(name, given[name])
        library = library_of(given["x"])
        lengths = given.pop("lengths", None)
        views = {name: library.view(as_input(value, name), name) for name, value in given.items()}
        if lengths is not None:
            views["lengths"] = library.view_lengths(_checked(lengths, norm, views["x"].layout[1]))
        device = views["x"].device
        out = {name: _view_target(library, target, name) for name, target in targets.items()}
        for name, view in (*views.items(), *out.items()):
            if view and view.device != device:
                raise ValueError(
                    f"{name} is on {device_name(view.device)}; expected the device of x, "
                    f"{device_name(device)}"
                )
        in_place = all(out.get(name) and targets[name] is given.get(name) for name in _RUNNING)
        direct = {
            name: view
            for name, view in out.items()
            if view and not any(_overlap(view, other) for other in views.values())
        }
        full = next((direct[name] for name in FULL_OUTPUTS if name in direct), None)
        plan, outputs, workspace_bytes, _ = _plan(
            device,
            method,
            norm,
            tuple((name, view.layout) for name, view in views.items()),
            wanted,
            full.layout[2] if full and full.layout[1] == views["x"].layout[1] else (),
            quant_scale,
            in_place,
            self._shared_gpu,
        )
        made, places = {}, []
        for name, layout in outputs:
            _check_target(name, layout, targets)
            if name in direct and direct[name].layout == layout:
                places.append(direct[name])
            else:
                made[name] = library.empty(layout, device)
                places.append(library.view(made[name], name))
        workspace = library.empty(("float64", (-(-workspace_bytes // 8),), (1,)), device)
        kernels().run(
            plan,
            library.stream(),
            self._threads or (len(os.sched_getaffinity(0)) if device == CPU else 1),
            library.view(workspace, "the workspace").address,
            *(view.address for view in (*views.values(), *places)),
        )
        arrays = library.finish(made, device)
        for name in targets.keys() & {*dict(outputs), *(_RUNNING if in_place else ())}:
            if name in arrays:
                targets[name][...] = arrays[name]
            arrays[name] = targets[name]
        if method in _SHARDS:
            arrays = {_SHARDS[method]: arrays["shard"]}
        return pick(Result(arrays, {}, None))


def _checked(lengths: Any, norm: Norm, shape: Sequence[int]) -> Any:
    """Another library's lengths may be on a GPU, where reading them would mean a wait."""
    if hasattr(lengths, "__dlpack__") and not isinstance(lengths, np.ndarray):
        return lengths
    lengths = as_lengths(lengths)
    if len(shape) >= 3:
        extent = shape[1 if norm.layout == "channels_last" else 2]
        for sample in np.flatnonzero((lengths < 0) | (lengths > extent)):
            raise InvalidArgumentError(
                "INVALID_ARGUMENT",
                f"lengths[{sample}] is {lengths[sample]}; expected 0 to {extent}, the extent of "
                "the first spatial axis of x",
            )
    return lengths


def _view_target(library: Library, target: Any, name: str) -> View | None:
    """None if the kernels cannot write to it where it is."""
    if not hasattr(target, "__dlpack__"):
        raise TypeError(f"{name} goes into a {type(target).__name__}; expected an array")
    if isinstance(target, np.ndarray) and not target.flags.writeable:
        raise ValueError(f"the array for {name} is read-only; expected one to write to")
    view = library.view(target, name)
    copied = view.owner is not target and type(view.owner) is type(target)
    return None if copied else view


def _overlap(one: View, other: View) -> bool:
    return one.address < other.end and other.address < one.end


def _check_target(name: str, layout: Layout, targets: Mapping[str, Any]) -> None:
    if name in targets and name in FULL_OUTPUTS:
        dtype, shape, _ = library_of(targets[name]).view(targets[name], name).layout
        if (dtype, shape) != layout[:2]:
            raise ValueError(f"out for {name} is {dtype} {shape}; expected {layout[0]} {layout[1]}")
