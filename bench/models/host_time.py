"""The host's time for a small call, which limits a model whose kernels are short."""

import contextlib
import copy
import importlib
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

_CALLS, _TURNS = 200, 21
# Starting a backward pass takes as long as several layers do, and a model pays for that once.
_DEPTH = 20


def _compare(
    layer: nn.Module, call: Callable[[nn.Module], object], repeats: int = _CALLS
) -> tuple[float, float]:
    ours = copy.deepcopy(layer.cuda())
    importlib.import_module("normd.torch").accelerate(ours)

    def microseconds(module: nn.Module) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(repeats):
            call(module)
        return (time.perf_counter() - start) / _CALLS * 1e6

    turns = [(microseconds(layer), microseconds(ours)) for _ in range(_TURNS)]
    theirs, own = map(statistics.median, zip(*turns, strict=True))
    return theirs, own


def measure() -> list[tuple[str, float, float]]:
    """For each piece of work, the microseconds of torch.nn's layers and of accelerated ones."""
    x = torch.randn(2, 64, 8, 64, device="cuda", dtype=torch.float16)
    layers = [
        nn.BatchNorm2d(64),
        nn.GroupNorm(8, 64),
        nn.InstanceNorm2d(64),
        nn.LayerNorm(64),
        nn.RMSNorm(64),
    ]
    rows = []
    for layer, suffix in [*((one, "") for one in layers), (layers[3], " with a default device")]:
        with torch.no_grad(), torch.device("cuda") if suffix else contextlib.nullcontext():
            times = _compare(layer.half().eval(), lambda module: module(x))
        rows.append((type(layer).__name__ + suffix, *times))
    leaf = x.clone().requires_grad_()

    def train(module: nn.Module) -> object:
        y = leaf
        for _ in range(_DEPTH):
            y = module(y)
        return torch.autograd.grad(y, (leaf, *module.parameters()), x)

    for name, block in [
        ("BatchNorm2d and ReLU", nn.Sequential(nn.BatchNorm2d(64), nn.ReLU())),
        ("LayerNorm", nn.LayerNorm(64).half()),
    ]:
        theirs, ours = _compare(block, train, _CALLS // _DEPTH)
        rows.append((f"{name}, forward and backward", theirs, ours))
    return rows
