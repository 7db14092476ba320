"""PyTorch's time for a layer: eager or compiled on the GPU, eager on the CPU."""

import functools
import math
from collections.abc import Callable

import torch
from layer import Call, Layer, time_cpu, time_gpu
from torch.nn import functional


def _normalize(layer: Layer, x: torch.Tensor, *state: torch.Tensor) -> torch.Tensor:
    scale, bias, mean, variance = state
    if layer.kind == "group":
        y = functional.group_norm(x, layer.groups, scale, bias)
    elif layer.kind == "instance":
        y = functional.instance_norm(x, None, None, scale, bias)
    elif layer.kind == "layer":
        y = functional.layer_norm(x, scale.shape, scale, bias)
    elif layer.kind == "rms":
        y = functional.rms_norm(x, scale.shape, scale, 1e-5)
    else:
        x = x.flatten(1) if layer.kind == "batch_per_activation" else x
        y = functional.batch_norm(x, mean, variance, scale, bias, training=True)
    return getattr(functional, layer.activation)(y) if layer.activation else y


def _calls(layer: Layer, backward: bool, device: str, compiled: bool, sets: int) -> list[Call]:
    size = math.prod(layer.shape[1:]) if layer.kind == "batch_per_activation" else layer.shape[1]
    dtype = torch.float32 if layer.kind.startswith("batch") else layer.dtype
    state = [torch.rand(size, dtype=dtype, device=device) + 0.5 for _ in range(4)]
    trained = [t.requires_grad_() for t in state[: 1 if layer.kind == "rms" else 2]]
    function: Callable[..., torch.Tensor] = functools.partial(_normalize, layer)
    if compiled:
        torch.compiler.reset()
        torch._functorch.config.donated_buffer = False  # Backward runs more than once.
        function = torch.compile(function, dynamic=False)
    calls: list[Call] = []
    for _ in range(sets):
        x = layer.random(device).requires_grad_()
        forward = functools.partial(function, x, *state)
        if backward:
            y = forward()
            arguments = (y, [x, *trained], torch.randn_like(y))
            calls.append(functools.partial(torch.autograd.grad, *arguments, retain_graph=True))
        else:
            calls.append(forward)
    return calls


def on_gpu(layer: Layer, backward: bool, compiled: bool) -> float:
    return time_gpu(_calls(layer, backward, "cuda", compiled, layer.sets(backward)))


def on_cpu(layer: Layer, backward: bool) -> float:
    return time_cpu(_calls(layer, backward, "cpu", False, 1)[0])


def warm_up(layer: Layer) -> None:
    _calls(layer, True, "cuda", True, 1)[0]()
