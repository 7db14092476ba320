"""Changes a whole model in place."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from .._client import Client
from .._local import Local
from ._eager import blocks
from ._eager.entry import Options, detach, entry_of, places_of_forward
from ._eager.norms import NormEntry
from ._eager.probe import restride
from ._eager.recipes import find_recipe, looks_like_a_norm
from ._modules import ORIGINALS, TWINS

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
_FAST_PATH = (
    "in eval mode with no gradients, PyTorch runs this nn.TransformerEncoderLayer as one operator "
    "that skips its norm layers, unless torch.backends.mha.set_fastpath_enabled(False) is called"
)


@dataclass
class Report:
    """What `accelerate` did. Each list holds the names of modules."""

    #: The norms that now run on normd.
    replaced: list[str] = field(default_factory=list)
    #: The norms that run as they did.
    left: list[str] = field(default_factory=list)
    #: The blocks that fuse their norms with what surrounds them.
    fused: list[str] = field(default_factory=list)
    #: Why a norm was left or a block was not fused, and anything else to know of a module.
    reasons: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        left = set(self.left)
        rows = [("module", "outcome", "reason")]
        rows += [
            (name or "(the model)", "left" if name in left else "not fused", reason)
            for name, reason in self.reasons.items()
        ]
        rows.append((f"{len(self.replaced)} norms", "replaced", ""))
        rows.append((f"{len(self.fused)} blocks", "fused", ""))
        widths = [max(len(row[column]) for row in rows) for column in range(2)]
        return "\n".join(
            f"{name:{widths[0]}}  {outcome:{widths[1]}}  {reason}".rstrip()
            for name, outcome, reason in rows
        )


_Named = list[tuple[str, Any]]


def _obstacle(module: nn.Module) -> str | None:
    """Why a module cannot have an entry."""
    if module._compiled_call_impl is not None:
        return "it is compiled"
    return None if any(places_of_forward(module)) else "something else has replaced its forward"


def _replace_norms(modules: _Named, options: Options) -> Report:
    report = Report()
    for name, module in modules:
        detach(module)
        if not looks_like_a_norm(module):
            continue
        if not options.accelerated and type(module) in TWINS and "forward" not in vars(module):
            module.__class__ = TWINS[type(module)]
        if isinstance(module, tuple(ORIGINALS)):
            vars(module)["client"] = options.client
        elif isinstance(reason := _obstacle(module) or find_recipe(module), str):
            report.left.append(name)
            report.reasons[name] = reason
            continue
        else:
            NormEntry(module, options).attach()
        report.replaced.append(name)
    return report


def _fuse_blocks(modules: _Named, options: Options, report: Report) -> None:
    for name, module in modules:
        if not (blocks.is_block(module) and any(map(entry_of, module.modules()))):
            continue
        found = _obstacle(module) or blocks.examine(module)
        if isinstance(found, str):
            report.reasons[name] = found
        elif found:
            blocks.BlockEntry(module, options).attach()
            report.fused.append(name)


def _modules_without(model: nn.Module, exclude: Iterable[str]) -> _Named:
    if isinstance(exclude, str):
        raise TypeError(f"exclude is the string {exclude!r}; expected a list of modules' names")
    named, excluded = dict(model.named_modules(remove_duplicate=False)), set()
    for name in exclude:
        if name not in named:
            raise ValueError(f"exclude has {name!r}; expected a name from model.named_modules()")
        excluded |= set(named[name].modules())
    return [(name, module) for name, module in model.named_modules() if module not in excluded]


def _skipping_layers(modules: _Named) -> list[str]:
    return [
        name
        for name, module in modules
        if isinstance(module, nn.TransformerEncoderLayer)
        and module.self_attn.batch_first
        and module.activation_relu_or_gelu
    ]


def _warn(reason: str, names: list[str]) -> None:
    shown = ", ".join(name or "the model" for name in names[:8])
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    warnings.warn(f"normd: {shown}{more}: {reason}", stacklevel=3)


def _lay_out(weight: Any, strides: Sequence[int]) -> None:
    """A fused optimizer pairs a weight's elements with its gradient's by their places in memory."""
    for tensor in (weight, weight.grad):
        if tensor is not None and tensor.stride() != tuple(strides):
            tensor.data = tensor.data.new_empty_strided(tensor.shape, strides).copy_(tensor.data)


def _plain_weight(module: nn.Module) -> Any:
    weight = module._parameters.get("weight")
    return weight if type(weight) is nn.Parameter and weight.dim() in _CHANNELS_LAST else None


def _put_channels_last(modules: _Named) -> None:
    for _, module in modules:
        if (
            isinstance(module, nn.modules.conv._ConvNd)
            and (weight := _plain_weight(module)) is not None
        ):
            vars(module).setdefault("_original_strides", weight.stride())
            layout = _CHANNELS_LAST[weight.dim()]
            _lay_out(weight, torch.empty_like(weight, device="meta", memory_format=layout).stride())


def convert(model: ModuleT, client: Client | Local | None = None) -> ModuleT:
    """Has the model's norm layers run on normd, in place and with the same parameters.

    The layers ignore autocast, and nothing is fused. A warning names any norm that is left.
    """
    modules = list(model.named_modules())
    report = _replace_norms(modules, Options(client, accelerated=False))
    for reason in dict.fromkeys(report.reasons.values()):
        names = [name for name in report.left if report.reasons[name] == reason]
        _warn(f"not converted, because {reason}", names)
    if not report.replaced and not report.left:
        _warn("it has no norm layers to convert", [""])
    if skipping := _skipping_layers(modules):
        _warn(_FAST_PATH, skipping)
    return model


def accelerate(
    model: nn.Module,
    keep_dtype: bool = False,
    channels_last: bool = False,
    exclude: Iterable[str] = (),
) -> Report:
    """Has the model's norms run in this process, fused with their neighbours where that can be.

    It changes the model in place, and `restore` undoes that. With `keep_dtype`, a norm's output has
    its input's type even under autocast. `channels_last` converts the convolutions' layout.
    `exclude` names modules that are left alone, with all inside them.
    """
    modules, options = (
        _modules_without(model, exclude),
        Options(Local(), True, keep_dtype, channels_last),
    )
    report = _replace_norms(modules, options)
    _fuse_blocks(modules, options, report)
    if skipping := _skipping_layers(modules):
        report.reasons |= dict.fromkeys(skipping, _FAST_PATH)
        _warn(_FAST_PATH, skipping)
    if channels_last:
        _put_channels_last(modules)
    return report


def restore(model: ModuleT) -> ModuleT:
    """Undoes `accelerate` or `convert`, in place."""
    for module in model.modules():
        detach(module)
        if type(module) in ORIGINALS:
            vars(module).pop("client", None)
            module.__class__ = ORIGINALS[type(module)]
        strides, weight = vars(module).pop("_original_strides", None), _plain_weight(module)
        if strides and weight is not None:
            # The weight may have been pruned or replaced, so only the order of its axes counts.
            like = torch.empty_strided(weight.shape, strides, device="meta")
            _lay_out(weight, restride(like, weight.shape))
    return model
