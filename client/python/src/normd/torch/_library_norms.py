"""The norm layers of other libraries.

There are hundreds, and they differ in little: which norm, over which axes, and what the attributes
are called. So each is tried against the few recipes that its attributes allow, and takes the one
that gives its numbers.
"""

import copy
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from . import _check, _layer
from ._adapted import adapted_class, library_of
from ._deferred import defer, may_fuse
from ._layer import Layer, State, tensor_of, tracked_state
from ._lazy import resolved

LIBRARIES = ("diffusers", "monai", "timm", "torchvision", "transformers")

_WEIGHTS = ("weight", "gamma", "scale")
_BIASES = ("bias", "beta")
_EPSILONS = ("eps", "variance_epsilon", "epsilon")

# Some video VAEs divide by the larger of a length and 1e-12. The least epsilon of the tuned kernels
# differs from that only where a pixel's channels are all below 1e-8.
_LENGTH_NORM = re.compile("RMS_norm$")
_LEAST_EPSILON = 1e-20

# The parts that timm's layers run after their norm, in this order.
_TAIL = ("drop", "act")


class Recipe(NamedTuple):
    #: The ranks of input on which the recipe was right.
    ranks: tuple[int, ...] = ()
    #: The extents of the channels or of the last axes, if the layer fixes them.
    extents: tuple[int, ...] = ()
    kind: str = ""
    #: As in Settings.
    last_axes: int = 0
    channels_last: bool = False
    #: Each of these names an attribute. Epsilon may also be a constant.
    weight: str | None = None
    bias: str | None = None
    epsilon: str | float = "eps"
    scale_offset: float = 0.0


class _LibraryLayer(Layer):
    _recipe = Recipe()

    def _takes(self, x: torch.Tensor) -> bool:
        return x.dim() in self._recipe.ranks and super()._takes(x)

    def _tail(self: Any) -> Sequence[nn.Module]:
        return [self._modules[name] for name in _TAIL if name in self._modules]

    def _epsilon(self) -> float:
        epsilon = self._recipe.epsilon
        return float(getattr(self, epsilon) if isinstance(epsilon, str) else epsilon)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs:
            return self._original_class.forward(self, *args, **kwargs)
        if self._modules and self._accelerated and may_fuse():
            return resolved(defer(self, args[0]))
        return self._forward(args[0])


class BatchNorm(_LibraryLayer, _layer.BatchLayer):
    pass


class SyncBatchNorm(_LibraryLayer, _layer.SyncBatchLayer):
    pass


class InstanceNorm(_LibraryLayer, _layer.InstanceLayer):
    pass


class GroupNorm(_LibraryLayer, _layer.GroupLayer):
    pass


class FrozenBatchNorm(_LibraryLayer):
    def _state(self: Any, x: torch.Tensor) -> State:
        return tracked_state(self)

    def _fields(self, x: torch.Tensor) -> dict[str, Any]:
        return {"kind": "batch", "epsilon": self._epsilon(), "frozen": True}


class AxesNorm(_LibraryLayer):
    """Layer or RMS norm, over the last axes or over the channels."""

    def _takes(self, x: torch.Tensor) -> bool:
        """An input of other extents might mean something else to the original."""
        ranks, extents, _, last_axes = self._recipe[:4]
        own = x.shape[-last_axes:] if last_axes else x.shape[1:2]
        return x.dim() in ranks and (not extents or own == extents)

    def _state(self, x: torch.Tensor) -> State:
        recipe = self._recipe
        weight = tensor_of(self, recipe.weight) if recipe.weight else None
        bias = tensor_of(self, recipe.bias) if recipe.bias else None
        if not recipe.last_axes:
            shape = (-1,) + (1,) * (x.dim() - 2)
            weight, bias = (None if one is None else one.reshape(shape) for one in (weight, bias))
        return weight, bias, None, None

    def _fields(self, x: torch.Tensor) -> dict[str, Any]:
        recipe = self._recipe
        return {
            "kind": recipe.kind,
            "epsilon": self._epsilon(),
            "last_axes": recipe.last_axes,
            "channels_last": recipe.channels_last,
            "scale_offset": recipe.scale_offset,
        }


_SUBCLASSES: dict[type, type] = {
    nn.SyncBatchNorm: SyncBatchNorm,
    nn.modules.batchnorm._BatchNorm: BatchNorm,
    nn.modules.instancenorm._InstanceNorm: InstanceNorm,
    nn.GroupNorm: GroupNorm,
}
_TORCH_NORMS = (*_SUBCLASSES, nn.LayerNorm, nn.RMSNorm, nn.modules.batchnorm._NormBase)


def looks_like_a_norm(module: nn.Module) -> bool:
    """A module that only holds a norm, or that normalizes weights, is none."""
    if isinstance(module, (Layer, *_TORCH_NORMS)):
        return True
    named = re.search(r"(?<!Weight)(?<!Spectral)Norm(?!al)|_norm$", type(module).__name__)
    holds = isinstance(module, nn.Sequential) or any(
        looks_like_a_norm(part) or isinstance(part, nn.modules.conv._ConvNd)
        for child in module.children()
        for part in child.modules()
    )
    return bool(named) and not holds


def _tensor_named(module: nn.Module, names: Sequence[str]) -> str | None:
    return next((name for name in names if torch.is_tensor(getattr(module, name, None))), None)


def _candidates(module: Any) -> Iterator[tuple[type, Recipe, tuple[int, ...]]]:
    """Each is an adapter, a recipe, and the extents of the channels or of the last axes."""
    for base, adapter in _SUBCLASSES.items():
        if issubclass(type(module), base):
            channels = getattr(module, "num_channels", None) or module.num_features
            yield adapter, Recipe(), (channels,)
            return
    epsilon: str | float
    epsilon = next(
        (one for one in _EPSILONS if isinstance(getattr(module, one, None), float)), 1e-5
    )
    if _tensor_named(module, ["running_var"]):
        yield FrozenBatchNorm, Recipe(epsilon=epsilon), tuple(module.running_var.shape)
        return
    if _LENGTH_NORM.search(type(module).__name__):
        epsilon = _LEAST_EPSILON
    weight, bias = _tensor_named(module, _WEIGHTS), _tensor_named(module, _BIASES)
    shape = getattr(module, weight).shape if weight else getattr(module, "normalized_shape", ())
    fixed = (shape,) if isinstance(shape, int) else tuple(shape)
    extents = fixed or (8,)
    channels = (torch.Size(extents).numel(),)
    # Some layers, such as Gemma's, store their weight about 0.
    for offset, kind in itertools.product((0.0, 1.0) if weight else (0.0,), ("layer", "rms")):
        recipe = Recipe((), fixed, kind, len(extents), False, weight, bias, epsilon, offset)
        # An axis of extent 1 would not show whether the norm runs along it.
        if 1 not in extents:
            yield AxesNorm, recipe, extents
        yield AxesNorm, recipe._replace(last_axes=0, extents=fixed and channels), channels


def _matches(sample: nn.Module, adapter: type, recipe: Recipe, shape: Sequence[int]) -> bool:
    """The small scale shows epsilon, and the large one any clamp."""
    for training, scale in itertools.product(_check.modes(sample), (None, 1, 300)):
        theirs, ours = (_check.fork(sample).train(training) for _ in range(2))
        ours.__class__ = adapted_class(adapter, type(sample))
        ours._recipe = recipe
        epsilon = ours._epsilon() if adapter in (AxesNorm, FrozenBatchNorm) else ours.eps
        x = (torch.randn(shape) + 0.5) * (scale or max(epsilon**0.5, 1e-6))
        expected = _check.outcome(theirs, lambda: theirs(x.clone()))  # noqa: B023
        actual = _check.outcome(ours, lambda: ours._unfused("pytorch", ours._state(x), x))  # noqa: B023
        if expected is None or not _check.same(expected, actual):
            return False
    return True


def _fit(sample: nn.Module, adapter: type, recipe: Recipe, extents: tuple[int, ...]) -> Recipe:
    """Fills in the ranks on which the recipe is right, and the layout that the original gives."""
    other = 3 if 3 not in extents else 5
    for rank in range(2, 6):
        shape = (2, *extents) + (other,) * (rank - 2)
        if recipe.last_axes:
            shape = (other,) * (rank - len(extents)) + extents
        if len(shape) != rank or not _matches(sample, adapter, recipe, shape):
            continue
        x = torch.randn(shape)
        half = copy.deepcopy(sample).eval().bfloat16()
        result = _check.outcome(half, lambda: half(x.bfloat16()))  # noqa: B023
        if result is None or result[0].dtype != torch.bfloat16:
            continue
        permutes = not result[0].is_contiguous()
        if permutes and (recipe.last_axes or adapter is not AxesNorm or rank == 3):
            continue
        recipe = recipe._replace(ranks=(*recipe.ranks, rank), channels_last=permutes)
    return recipe


def find_adapter(module: nn.Module) -> tuple[type, Recipe] | str:
    """The adapter for a norm that is not torch.nn's own, or the reason why there is none."""
    kind = type(module)
    if nn.utils.parametrize.is_parametrized(module):
        return "its parameters are parametrized"
    author = next(base for base in kind.__mro__ if "forward" in vars(base))
    if library_of(author) not in LIBRARIES and not (
        library_of(author) == "torch" and isinstance(module, _TORCH_NORMS)
    ):
        return "normd does not know its class, whose forward may do more than normalize"
    if module._modules.keys() - set(_TAIL):
        return "it has layers of its own inside"
    with _check.isolated():
        sample = _check.sample_of(module)
        for adapter, recipe, extents in _candidates(sample):
            recipe = _fit(sample, adapter, recipe, extents)
            if recipe.ranks:
                return adapter, recipe
    return "on a small input, it computes something other than normd's norms"
