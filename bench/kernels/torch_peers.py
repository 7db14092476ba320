"""PyTorch's time for a layer: eager or compiled on the GPU, eager on the CPU."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo.config
import torch._functorch.config
from layer import Call, Layer, time_cpu, time_gpu
from torch.nn import functional


def _over_channels(
    layer: Layer, x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    """Layer or RMS norm over axis 1, in the plain operators that the compiler fuses best."""
    wide, shape = x.float(), (-1, *[1] * (x.dim() - 2))
    if layer.kind == "layer":
        wide = wide - wide.mean(1, keepdim=True)
    y = wide * torch.rsqrt(wide.square().mean(1, keepdim=True) + 1e-5) * scale.view(shape)
    return (y + bias.view(shape) if layer.kind == "layer" else y).to(x.dtype)


def _over_last_axis(
    layer: Layer, x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor
) -> torch.Tensor:
    if layer.variant == "adaptive":
        plain = functional.layer_norm if layer.kind == "layer" else functional.rms_norm
        y = plain(x, x.shape[-1:]) * scale
        return y + bias if layer.kind == "layer" else y
    if layer.kind == "layer":
        return functional.layer_norm(x, scale.shape, scale, bias)
    return functional.rms_norm(x, scale.shape, scale, 1e-5)


def _normalize(
    layer: Layer, x: torch.Tensor, residual: torch.Tensor | None, *state: torch.Tensor
) -> torch.Tensor:
    scale, bias, mean, variance = state
    x = x.float() if layer.variant == "out32" else x
    if layer.kind == "group":
        y = functional.group_norm(x, layer.groups, scale, bias)
    elif layer.kind == "instance":
        y = functional.instance_norm(x, None, None, scale, bias)
    elif layer.reduces_last_axis:
        y = _over_last_axis(layer, x, scale, bias)
    elif layer.variant == "over_c" and torch.compiler.is_compiling() and not layer.channels_last:
        y = _over_channels(layer, x, scale, bias)
    elif layer.variant == "over_c":
        y = _over_last_axis(layer, x.movedim(1, -1), scale, bias).movedim(-1, 1)
    else:
        x = x.flatten(1) if layer.kind == "batch_per_activation" else x
        y = functional.batch_norm(
            x, mean, variance, scale, bias, training=layer.variant != "frozen"
        )
    y = y if residual is None else y + residual
    y = getattr(functional, layer.activation)(y) if layer.activation else y
    return y.bfloat16() if layer.variant == "out16" else y


def _normalize_sum(
    layer: Layer, x: torch.Tensor, addend: torch.Tensor, *state: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + addend
    return _normalize(layer, total, None, *state), total


def _eager(layer: Layer) -> Callable[..., Any]:
    return functools.partial(_normalize_sum if layer.skip else _normalize, layer)


def _parameter_shape(layer: Layer) -> tuple[int, ...]:
    if layer.kind == "batch_per_activation":
        return (math.prod(layer.shape[1:]),)
    if layer.variant == "adaptive":
        return (layer.shape[0], 1, layer.shape[-1])
    return (layer.shape[-1 if layer.reduces_last_axis else 1],)


@functools.cache
def _compiled(layer: Layer) -> Callable[..., Any]:
    torch._functorch.config.donated_buffer = False  # Backward runs more than once.
    torch._dynamo.config.recompile_limit = 1000  # Every case is a version of one function.
    return torch.compile(_eager(layer), dynamic=False, fullgraph=True)


def calls_of(
    layer: Layer, backward: bool, device: str, function: Callable[..., Any], sets: int
) -> list[Call]:
    wide = layer.kind.startswith("batch") or layer.variant == "out32"
    dtype = torch.float32 if wide else layer.dtype
    state = [
        torch.rand(_parameter_shape(layer), dtype=dtype, device=device) + 0.5 for _ in range(4)
    ]
    trained = [t.requires_grad_() for t in state[: 1 if layer.kind == "rms" else 2]]
    calls: list[Call] = []
    for _ in range(sets):
        x = layer.random(device).requires_grad_()
        residuals = [layer.random(device).requires_grad_()] if layer.variant == "residual" else []
        if layer.skip:
            residuals = [torch.randn_like(x).requires_grad_()]
        forward = functools.partial(function, x, next(iter(residuals), None), *state)
        if backward:
            y = forward()
            outputs = y if layer.skip else [y.contiguous() if layer.variant == "dy_nchw" else y]
            dy = [torch.randn_like(one) for one in outputs]
            arguments = (y, [x, *residuals, *trained], dy)
            calls.append(functools.partial(torch.autograd.grad, *arguments, retain_graph=True))
        else:
            calls.append(forward)
    return calls


def on_gpu(layer: Layer, backward: bool, compiled: bool) -> float:
    function = _compiled(layer) if compiled else _eager(layer)
    return time_gpu(calls_of(layer, backward, "cuda", function, layer.sets(backward)))


def on_cpu(layer: Layer, backward: bool) -> float:
    return time_cpu(calls_of(layer, backward, "cpu", _eager(layer), 1)[0])


def warm_up(layer: Layer) -> None:
    calls_of(layer, True, "cuda", _compiled(layer), 1)[0]()
