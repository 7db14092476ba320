"""Finds the recipe for a norm module.

Other libraries have hundreds, and they differ in little: which norm, over which axes, and what the
attributes are called. So each is tried against the few recipes that its attributes allow, and takes
the one that gives its numbers.
"""

import contextlib
import itertools
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from .. import _layers
from .._layers import TORCH_RECIPES, Recipe
from .._operator.settings import LEAST_EPSILON
from .entry import ATTRIBUTES
from .origins import functions_are_known, is_constant, is_known, methods_of

#: The parts that timm's layers run after their norm, in this order.
TAIL = ("drop", "act")

_WEIGHTS = ("weight", "gamma", "scale")
_BIASES = ("bias", "beta")
_EPSILONS = ("eps", "variance_epsilon", "epsilon")

# These norms of some video VAEs call F.normalize.
_LENGTH_NORM = re.compile("RMS_norm$")

_MOST_RECIPES = 1024
_RECIPES: dict[object, Recipe | str] = {}


def looks_like_a_norm(module: nn.Module) -> bool:
    """A module that only holds a norm, or that normalizes weights, is none."""
    if isinstance(module, (*TORCH_RECIPES, nn.modules.batchnorm._NormBase)):
        return True
    named = re.search(r"(?<!Weight)(?<!Spectral)Norm(?!al)|_norm$", type(module).__name__)
    return bool(named) and not (
        isinstance(module, nn.Sequential)
        or any(
            looks_like_a_norm(part) or isinstance(part, nn.modules.conv._ConvNd)
            for child in module.children()
            for part in child.modules()
        )
    )


def constants_of(module: nn.Module) -> tuple[str, ...]:
    """The names of the plain attributes that may decide what a norm computes."""
    ignored = ("momentum", "_is_full_backward_hook", "_compiled_call_impl")
    return tuple(
        name for name, one in vars(module).items() if is_constant(one) and name not in ignored
    )


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Nothing of the caller's sees what runs inside."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def twin_of(module: nn.Module, copy: Callable[[Any], Any]) -> Any:
    """A module of the same class with copies of the tensors, and with no hook, patch or tail."""
    twin = object.__new__(type(module))

    def copied(values: dict[str, Any]) -> dict[str, Any]:
        return {name: copy(one) if torch.is_tensor(one) else one for name, one in values.items()}

    fields = copied(
        {name: one for name, one in vars(module).items() if name not in ("forward", *ATTRIBUTES)}
    )
    fields |= {name: OrderedDict() for name in fields if name.endswith("_hooks")}
    fields |= {name: copied(fields[name]) for name in ("_parameters", "_buffers")}
    vars(twin).update(fields, _modules=dict.fromkeys(module._modules, lambda x: x))
    return twin


def _tensor_named(module: nn.Module, names: Sequence[str]) -> str | None:
    return next((name for name in names if torch.is_tensor(getattr(module, name, None))), None)


def _candidates(module: Any) -> Iterator[tuple[Recipe, tuple[int, ...]]]:
    """Each comes with the extents of the channels, or of the last axes."""
    recipe = _layers.torch_recipe(type(module))
    if recipe and recipe.last_axes == 0:
        yield recipe, (getattr(module, "num_channels", None) or module.num_features,)
        return
    epsilon: str | float
    epsilon = next(
        (one for one in _EPSILONS if isinstance(getattr(module, one, None), float)), 1e-5
    )
    if _tensor_named(module, ["running_var"]):
        yield Recipe("frozen", _layers.TRACKING, epsilon), tuple(module.running_var.shape)
        return
    if _LENGTH_NORM.search(type(module).__name__):
        epsilon = LEAST_EPSILON
    weight, bias = _tensor_named(module, _WEIGHTS), _tensor_named(module, _BIASES)
    shape = getattr(module, weight).shape if weight else getattr(module, "normalized_shape", ())
    extents = ((shape,) if isinstance(shape, int) else tuple(shape)) or (8,)
    # Some layers, such as Gemma's, store their weight about 0.
    for offset, kind in itertools.product((0.0, 1.0) if weight else (0.0,), ("layer", "rms")):
        recipe = Recipe(kind, (weight, bias, None, None), epsilon, len(extents), offset)
        # An axis of extent 1 would not show whether the norm runs along it.
        if 1 not in extents:
            yield recipe, extents
        yield recipe._replace(last_axes=0), (torch.Size(extents).numel(),)


def _matches(sample: nn.Module, recipe: Recipe, x: torch.Tensor) -> bool:
    """The small scale shows epsilon, and the large one any clamp."""
    epsilon = _layers.settings_of(sample, recipe, "", x).epsilon
    # A check must make no exchange with other ranks.
    modes = (False,) if isinstance(sample, nn.SyncBatchNorm) else (False, True)
    for training, scale in itertools.product(modes, (max(epsilon**0.5, 1e-6), 1, 300)):
        theirs, ours = (twin_of(sample, torch.clone) for _ in range(2))
        theirs.training = ours.training = training
        try:
            expected = [type(theirs).forward(theirs, x * scale), theirs._buffers]
            actual = [_layers.run(ours, recipe, "local", x * scale, composite=True), ours._buffers]
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
        except Exception:
            return False
    return True


def _fit(module: nn.Module) -> Recipe | str:
    """The real weights may be on any device, and may be zeros, which would hide a difference."""
    random = torch.Generator().manual_seed(0)

    def noise(shape: Sequence[int]) -> torch.Tensor:
        return torch.rand(shape, generator=random, dtype=torch.float32) + 0.5

    sample = twin_of(
        module,
        lambda one: noise(one.shape).to(torch.float32 if one.is_floating_point() else one.dtype),
    )
    best: Recipe | str = "on a small input, it computes something other than normd's norms"
    for recipe, extents in _candidates(sample):
        other, ranks = 3 if 3 not in extents else 5, []
        for rank in range(2, 6):
            shape = (2, *extents) + (other,) * (rank - 2)
            if recipe.last_axes:
                shape = (other,) * (rank - len(extents)) + extents
            if len(shape) == rank and _matches(sample, recipe, noise(shape) * 3 - 2.5):
                ranks.append(rank)
        # On a matrix, the channels are also the last axis.
        if len(ranks) > (0 if isinstance(best, str) else len(best.ranks or ())):
            best = recipe._replace(ranks=tuple(ranks))
    return best


def find_recipe(module: Any) -> Recipe | str:
    """Gives the reason if there is none."""
    kind, fields = type(module), vars(module)
    names = methods_of(kind)
    methods = tuple(getattr(kind, name) for name in names)
    if isinstance(module, nn.modules.lazy.LazyModuleMixin):
        return "it is a lazy layer; run the model once first"
    if nn.utils.parametrize.is_parametrized(module):
        return "its parameters are parametrized"
    if not (
        all(map(is_known, methods))
        and fields.keys().isdisjoint(names[1:])
        and functions_are_known()
    ):
        return "normd does not know its code, which may do more than normalize"
    if module._modules.keys() - set(TAIL):
        return "it has layers of its own inside"
    if not all(is_constant(fields.get(name)) for name in (*_EPSILONS, "num_groups")):
        return "its settings are not plain numbers"
    recipe = _layers.torch_recipe(kind)
    if recipe and methods[0].__module__.startswith("torch.nn."):
        return recipe
    constants = tuple((name, fields[name]) for name in constants_of(module) if name != "training")
    tensors = {**fields, **module._parameters, **module._buffers}
    with isolated():
        shapes = tuple((name, one.shape) for name, one in tensors.items() if torch.is_tensor(one))
        key = (kind, methods, constants, shapes)
        if key not in _RECIPES:
            if len(_RECIPES) >= _MOST_RECIPES:
                _RECIPES.clear()
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                _RECIPES[key] = _fit(module)
    return _RECIPES[key]
