"""Reads a norm module by a recipe, and runs it on a client by the long way."""

import warnings
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from .._operations import last_axes
from ._operator.autograd import normalize, route
from ._operator.settings import Lengths, Settings, as_lengths, rms_epsilon

_AFFINE = ("weight", "bias", None, None)
TRACKING = ("weight", "bias", "running_mean", "running_var")


class Recipe(NamedTuple):
    """How a norm module's attributes make a call."""

    #: As in Settings, or "frozen" for a batch norm that never trains.
    kind: str
    #: The attributes that hold the weight, the bias and the running pair.
    tensors: tuple[str | None, ...]
    #: An attribute, or a constant.
    epsilon: str | float = "eps"
    #: As in Settings. None is the length of `normalized_shape`.
    last_axes: int | None = 0
    scale_offset: float = 0.0
    #: For another library's norm: the ranks of input on which the recipe was right.
    ranks: tuple[int, ...] | None = None


TORCH_RECIPES: dict[type, Recipe] = {
    nn.modules.batchnorm._BatchNorm: Recipe("batch", TRACKING),
    nn.modules.instancenorm._InstanceNorm: Recipe("instance", TRACKING),
    nn.GroupNorm: Recipe("group", _AFFINE),
    nn.LayerNorm: Recipe("layer", _AFFINE, last_axes=None),
    nn.RMSNorm: Recipe("rms", ("weight", None, None, None), last_axes=None),
}


def torch_recipe(kind: type) -> Recipe | None:
    return next((one for base, one in TORCH_RECIPES.items() if issubclass(kind, base)), None)


def tensors_of(module: Any, names: Iterable[str | None]) -> list[Any]:
    """This is several times quicker than nn.Module's own search."""
    parameters, buffers = module._parameters, module._buffers
    return [
        name
        and (
            parameters[name]
            if name in parameters
            else buffers[name]
            if name in buffers
            else getattr(module, name)
        )
        for name in names
    ]


def along_channels(parameter: Any, x: torch.Tensor) -> Any:
    return None if parameter is None else parameter.reshape((-1,) + (1,) * (x.dim() - 2))


def counter_of(module: Any, recipe: Recipe) -> Any:
    """The count of batches, if this call adds one to it."""
    counts = recipe.kind == "batch" and module.training and module.track_running_stats
    return module._buffers.get("num_batches_tracked") if counts else None


def momentum_of(module: Any, counter: Any) -> float:
    if module.momentum is None:
        return 0.0 if counter is None else 1 / (int(counter) + 1)
    return float(module.momentum)


def uses_running_pair(module: Any, recipe: Recipe) -> bool:
    return not (recipe.kind == "batch" and module.training and not module.track_running_stats)


def group_of(module: Any) -> dist.ProcessGroup | None:
    """The processes with which the module shares its statistics."""
    if not (
        isinstance(module, nn.SyncBatchNorm)
        and module.training
        and dist.is_available()
        and dist.is_initialized()
    ):
        return None
    group: dist.ProcessGroup | None = module.process_group or dist.group.WORLD
    return group


def settings_of(module: Any, recipe: Recipe, client: str, x: torch.Tensor) -> Settings:
    """The momentum is left out."""
    kind, count = recipe.kind, recipe.last_axes
    epsilon = getattr(module, recipe.epsilon) if isinstance(recipe.epsilon, str) else recipe.epsilon
    frozen = kind == "frozen"
    if kind == "batch":
        frozen = not module.training and module.running_mean is not None
    elif kind == "instance":
        frozen = not module.training and bool(module.track_running_stats)
    return Settings(
        client,
        "batch" if kind == "frozen" else kind,
        rms_epsilon(epsilon, x.dtype),
        x.dtype,
        groups=module.num_groups if kind == "group" else 0,
        last_axes=len(module.normalized_shape) if count is None else count,
        frozen=frozen,
        scale_offset=recipe.scale_offset,
    )


def _check(module: Any, settings: Settings, x: torch.Tensor) -> None:
    if settings.last_axes:
        last_axes(x.shape, getattr(module, "normalized_shape", x.shape[-1]))
    values = x.numel() // max(x.shape[1], 1) if settings.kind == "batch" else x.shape[2:].numel()
    if (
        settings.kind in ("batch", "instance")
        and values == 1
        and not settings.frozen
        and group_of(module) is None
    ):
        warnings.warn(
            f"normd: {type(module).__name__} has one value for each statistic, so its output does "
            "not depend on its input. PyTorch refuses such a call.",
            stacklevel=2,
        )


def run(
    module: Any,
    recipe: Recipe,
    client: str,
    x: Any,
    lengths: Lengths = None,
    composite: bool = False,
) -> torch.Tensor | None:
    """Gives None if the module's original forward should run instead.

    `composite` has PyTorch's operators follow the recipe.
    """
    if not isinstance(x, torch.Tensor) or (recipe.ranks and x.dim() not in recipe.ranks):
        return None
    weight, bias, *running = tensors_of(module, recipe.tensors)
    way, group = route(client, (x, weight, bias, *running)), group_of(module)
    # A traced model keeps PyTorch's own exchange.
    if composite or (way == "operator" and group is not None):
        way = "pytorch"
    if way == "pytorch" and lengths is None and not composite:
        return None
    if recipe.kind in ("batch", "instance") and not recipe.ranks:
        module._check_input_dim(x)
    unbatched = recipe.kind == "instance" and x.dim() == module._get_no_batch_dim()
    x = x[None] if unbatched else x
    settings, counter = settings_of(module, recipe, client, x), counter_of(module, recipe)
    _check(module, settings, x)
    if settings.axes == (1,):
        weight, bias = along_channels(weight, x), along_channels(bias, x)
    if recipe.kind in ("batch", "instance"):
        name = "" if group is None else group.group_name
        settings = settings._replace(momentum=momentum_of(module, counter), group=name)
    inputs = (x, weight, bias, None, None, as_lengths(lengths, x))
    mean, variance = running if uses_running_pair(module, recipe) else (None, None)
    # A checkpoint's recomputation may stop inside the call, so the count comes first.
    if counter is not None:
        counter.add_(1)
    y = normalize(way, settings, inputs, mean, variance)[0]
    return y.squeeze(0) if unbatched else y
