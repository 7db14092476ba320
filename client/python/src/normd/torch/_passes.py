"""The forward and backward pass of every kind of norm, on a server or in this process."""

from collections.abc import Sequence

import torch
import torch.distributed as dist

from .._functions import default_client
from .._local import merge_shards
from . import _local, _remote
from ._settings import Settings

OptionalTensor = torch.Tensor | None

FORWARD_INPUTS = ("x", "scale", "bias", "residual", "running_mean", "running_variance", "moments")
BACKWARD_INPUTS = ("x", "scale", "bias", "residual", "saved_mean", "saved_inv_variance", "dy")
GRADIENTS = ("dx", "dscale", "dbias", "dresidual")


def _call(
    method: str,
    settings: Settings,
    dtype: torch.dtype,
    names: tuple[str, ...],
    tensors: Sequence[OptionalTensor],
    outputs: tuple[str, ...],
    updates: bool = False,
) -> dict[str, torch.Tensor]:
    """The first tensor is x, and `dtype` is the type of the outputs that have its shape.

    `updates` has the running statistics updated in place.
    """
    if not settings.client:
        settings = settings._replace(client=default_client()._key)
    call = _local.call if is_local(settings.client) else _remote.call
    return call(method, settings, dtype, names, tensors, outputs, updates)


def is_local(client: str) -> bool:
    return (client or default_client()._key) in ("local", "local, shared")


def _merged(name: str, shard: torch.Tensor, group: dist.ProcessGroup) -> torch.Tensor:
    """Every rank merges in the same order, and so gets the same bits."""
    shard = shard.contiguous()
    shards = [torch.empty_like(shard) for _ in range(dist.get_world_size(group))]
    dist.all_gather(shards, shard, group)
    merged: torch.Tensor = merge_shards(name, shards)
    return merged


def forward_outputs(settings: Settings, saves: bool) -> tuple[str, ...]:
    if not saves:
        return ("y",)
    return ("y", "saved_inv_variance") + ("saved_mean",) * (settings.kind != "rms")


def forward(
    settings: Settings,
    inputs: Sequence[OptionalTensor],
    running_mean: OptionalTensor,
    running_var: OptionalTensor,
    group: dist.ProcessGroup | None,
    saves: bool,
) -> tuple[torch.Tensor, OptionalTensor, OptionalTensor]:
    """Gives y and, if `saves`, the statistics. `inputs` are x, weight, bias and residual."""
    moments = None
    if group is not None:
        own = _call("ComputeMoments", settings, settings.dtype, ("x",), inputs[:1], ("shard",))
        moments = _merged("moments", own["shard"], group)
    results = _call(
        "Forward",
        settings,
        settings.dtype,
        FORWARD_INPUTS,
        (*inputs, running_mean, running_var, moments),
        forward_outputs(settings, saves),
        running_mean is not None and not settings.frozen,
    )
    return results["y"], results.get("saved_mean"), results.get("saved_inv_variance")


def gradient_dtype(x: torch.Tensor, residual: OptionalTensor) -> torch.dtype:
    """dx and dresidual share a type, in which neither may lose precision."""
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)


def backward(
    settings: Settings,
    inputs: Sequence[OptionalTensor],
    mean: OptionalTensor,
    inv_variance: torch.Tensor,
    dy: torch.Tensor,
    group: dist.ProcessGroup | None,
    needed: Sequence[bool],
) -> list[OptionalTensor]:
    """Gives the gradients of the inputs that `needed` marks."""
    x, _, _, residual = inputs
    assert x is not None
    names: tuple[str, ...] = BACKWARD_INPUTS
    tensors = [*inputs, mean, inv_variance, dy]
    dtype = gradient_dtype(x, residual)
    if group is not None:
        own = _call("ComputeGradientSums", settings, dtype, names, tensors, ("shard",))
        names += ("gradient_sums",)
        tensors.append(_merged("gradient_sums", own["shard"], group))
    wanted = tuple(name for name, one in zip(GRADIENTS, needed, strict=True) if one)
    results = _call("Backward", settings, dtype, names, tensors, wanted) if wanted else {}
    return [results.get(name) for name in GRADIENTS]
