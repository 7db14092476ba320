"""The forward and backward pass of every kind of norm, on a server or in this process."""

from collections.abc import Sequence

import torch

from ..._functions import default_client
from .._remote import calls
from . import native, ranks
from .settings import (
    FORWARD_INPUTS,
    GRADIENTS,
    INPUTS,
    OptionalTensor,
    Settings,
    gradient_dtype,
)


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
    call = native.run if is_local(settings.client) else calls.run
    return call(method, settings, dtype, names, tensors, outputs, updates)


def is_local(client: str) -> bool:
    return (client or default_client()._key) in ("local", "local, shared")


def forward_outputs(settings: Settings, saves: bool) -> tuple[str | None, ...]:
    """The names of y, the sum and the saved pair, with None for each that the call lacks."""
    mean = "saved_mean" if saves and settings.kind != "rms" else None
    return "y", "sum" if settings.sums else None, mean, "saved_inv_variance" if saves else None


def forward(
    settings: Settings,
    inputs: Sequence[OptionalTensor],
    running_mean: OptionalTensor,
    running_var: OptionalTensor,
    saves: bool,
) -> tuple[torch.Tensor, OptionalTensor, OptionalTensor, OptionalTensor]:
    """Gives y, x + addend if the settings ask for it, and, if `saves`, the statistics."""
    moments = None
    if settings.group:
        assert inputs[0] is not None
        ranks.check_agreement(settings, inputs[0])
        only_x = (inputs[0], None, None, None, *inputs[4:])
        own = _call("ComputeMoments", settings, settings.dtype, INPUTS, only_x, ("shard",))
        moments = ranks.merged("moments", own["shard"], settings)
    results = _call(
        "Forward",
        settings,
        settings.dtype,
        FORWARD_INPUTS,
        (*inputs, running_mean, running_var, moments),
        tuple(filter(None, forward_outputs(settings, saves))),
        running_mean is not None and not settings.frozen,
    )
    mean, inv_variance = results.get("saved_mean"), results.get("saved_inv_variance")
    return results["y"], results.get("sum"), mean, inv_variance


def backward(
    settings: Settings,
    tensors: Sequence[OptionalTensor],
    needed: Sequence[bool],
) -> list[OptionalTensor]:
    """Takes the `backward_inputs`, and gives the GRADIENTS that `needed` marks."""
    assert tensors[0] is not None
    names = settings.backward_inputs
    dtype = gradient_dtype(tensors[0], tensors[3])
    if settings.group:
        own = _call("ComputeGradientSums", settings, dtype, names[:-1], tensors[:-1], ("shard",))
        names += ("gradient_sums",)
        tensors = (*tensors, ranks.merged("gradient_sums", own["shard"], settings))
    wanted = tuple(name for name, one in zip(GRADIENTS, needed, strict=True) if one)
    results = _call("Backward", settings, dtype, names, tensors, wanted) if wanted else {}
    return [results.get(name) for name in GRADIENTS]
