"""One autograd function for every kind of norm."""

import itertools
from dataclasses import dataclass
from typing import Any, cast

import torch
import torch.distributed as dist

from .._calls import Norm
from .._client import Client
from .._tensors import Array
from . import _composite
from ._transport import call


@dataclass(frozen=True)
class Layer:
    """All of a call that has no gradient."""

    client: Client
    norm: Norm
    running_mean: torch.Tensor | None = None
    running_var: torch.Tensor | None = None
    #: The processes that share their statistics.
    group: dist.ProcessGroup | None = None


def _gather(shard: torch.Tensor, group: dist.ProcessGroup) -> list[Array]:
    shard = shard.contiguous()
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shards, shard, group)
    return [one.cpu().numpy() for one in shards]


def _differentiable_gradients(ctx: Any, dy: torch.Tensor) -> list[torch.Tensor | None]:
    """Under create_graph, the gradients need a history, which the server's results lack."""
    layer: Layer = ctx.layer
    # Aliases keep each gradient to its own path, even if one input was computed from another.
    x, weight, bias = (None if one is None else one.view_as(one) for one in ctx.saved_tensors)
    assert x is not None
    frozen = None
    if layer.norm.mode == "inference":
        frozen = ctx.statistics["saved_mean"], ctx.statistics["saved_inv_variance"]
    y = _composite.normalize(layer.norm, x, weight, bias, frozen, layer.group)
    needed = ctx.needs_input_grad[:3]
    inputs = list(itertools.compress((x, weight, bias), needed))
    gradients = iter(
        torch.autograd.grad(y, cast(list[torch.Tensor], inputs), dy, create_graph=True)
    )
    return [next(gradients) if one else None for one in needed]


class Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        layer: Layer,
    ) -> torch.Tensor:
        client, norm = layer.client, layer.norm
        running = {"running_mean": layer.running_mean, "running_variance": layer.running_var}
        updated = {
            name: tensor
            for name, tensor in running.items()
            if tensor is not None and norm.mode == "training"
        }
        saved = ["saved_inv_variance"] + ["saved_mean"] * (norm.kind != "rms")
        moments = None
        if layer.group:
            moments = _gather(call(client, "ComputeMoments", norm, x=x)["moments"], layer.group)
        outputs = call(
            client,
            "Forward",
            norm,
            x=x,
            scale=weight,
            bias=bias,
            moments=moments,
            outputs=["y", *saved, *updated],
            **running,
        )
        for name, tensor in updated.items():
            tensor.copy_(outputs[name])
        ctx.save_for_backward(x, weight, bias)
        ctx.layer, ctx.statistics = layer, {name: outputs[name] for name in saved}
        return outputs["y"]

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight, bias = ctx.saved_tensors
        layer: Layer = ctx.layer
        if torch.is_grad_enabled():
            return *_differentiable_gradients(ctx, dy), None
        arguments = {"x": x, "dy": dy, "scale": weight, "bias": bias, **ctx.statistics}
        if layer.group:
            sums = call(layer.client, "ComputeGradientSums", layer.norm, **arguments)[
                "gradient_sums"
            ]
            arguments["gradient_sums"] = _gather(sums, layer.group)
        names = ("dx", "dscale", "dbias")
        wanted = [name for name, needed in zip(names, ctx.needs_input_grad, strict=False) if needed]
        outputs = call(layer.client, "Backward", layer.norm, outputs=wanted, **arguments)
        return *(outputs.get(name) for name in names), None
