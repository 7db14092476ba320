"""Changes a whole model in place."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from .._client import Client
from .._local import Local
from . import _check, _library_blocks, _library_norms
from ._adapted import Adapted, adapted_class
from ._deferred import Block
from ._layer import Layer
from ._modules import OWN_ATTRIBUTES, TWINS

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


def _once_for_each_configuration(find: Callable[[nn.Module], Any]) -> Callable[[nn.Module], Any]:
    known: dict[object, Any] = {}

    def remembering(module: nn.Module) -> Any:
        key = _check.configuration(module)
        if key not in known:
            known[key] = find(module)
        return known[key]

    return remembering


def _replace_norms(model: nn.Module, attributes: dict[str, Any]) -> Report:
    report = Report()
    find_adapter = _once_for_each_configuration(_library_norms.find_adapter)
    for name, module in model.named_modules():
        if not _library_norms.looks_like_a_norm(module):
            continue
        found = None
        if "forward" in vars(module):
            found = "something else has replaced its forward"
        elif type(module) in TWINS:
            module.__class__ = TWINS[type(module)]
        elif isinstance(module, nn.modules.lazy.LazyModuleMixin):
            found = "it is a lazy layer; run the model once first"
        elif not isinstance(module, Layer):
            found = find_adapter(module)
        if isinstance(found, str):
            report.left.append(name)
            report.reasons[name] = found
            continue
        if found:
            module.__class__ = adapted_class(found[0], type(module))
            vars(module)["_recipe"] = found[1]
        vars(module).update(attributes)
        report.replaced.append(name)
    return report


def _skipping_layers(model: nn.Module) -> list[str]:
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.TransformerEncoderLayer)
        and module.self_attn.batch_first
        and module.activation_relu_or_gelu
    ]


def _warn(reason: str, names: list[str]) -> None:
    shown = ", ".join(name or "the model" for name in names[:8])
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    warnings.warn(f"normd: {shown}{more}: {reason}", stacklevel=3)


def _innermost_first(name: str, module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    for own, child in module.named_children():
        yield from _innermost_first(f"{name}.{own}" if name else own, child)
    yield name, module


def _unfuse(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Block) and isinstance(module, Adapted):
            module.__class__ = module._original_class


def _put_channels_last(model: nn.Module) -> None:
    for module in model.modules():
        weight = module._parameters.get("weight")
        if weight is None or nn.parameter.is_lazy(weight):
            continue
        if isinstance(module, nn.modules.conv._ConvNd) and weight.dim() in _CHANNELS_LAST:
            vars(module).setdefault("_original_strides", weight.stride())
            weight.data = weight.data.to(memory_format=_CHANNELS_LAST[weight.dim()])


def convert(model: ModuleT, client: Client | Local | None = None) -> ModuleT:
    """Has the model's norm layers run on normd, in place and with the same parameters.

    The layers ignore autocast, and nothing is fused. A warning names any norm that is left.
    """
    _unfuse(model)
    report = _replace_norms(model, {"client": client, "_accelerated": False, "_keep_dtype": False})
    for reason in dict.fromkeys(report.reasons.values()):
        names = [name for name in report.left if report.reasons[name] == reason]
        _warn(f"not converted, because {reason}", names)
    if not report.replaced and not report.left:
        _warn("it has no norm layers to convert", [""])
    if skipping := _skipping_layers(model):
        _warn(_FAST_PATH, skipping)
    return model


def accelerate(model: nn.Module, keep_dtype: bool = False, channels_last: bool = False) -> Report:
    """Has the model's norms run in this process, fused with their neighbours where that can be.

    It changes the model in place, and `restore` undoes that. With `keep_dtype`, a norm's output has
    its input's type even under autocast. `channels_last` converts the convolutions' layout.
    """
    attributes = {"client": Local(), "_accelerated": True, "_keep_dtype": keep_dtype}
    report = _replace_norms(model, attributes)
    find_adapter = _once_for_each_configuration(_library_blocks.find_adapter)
    for name, module in _innermost_first("", model):
        if not isinstance(module, Block) and _library_blocks.may_be_a_block(module):
            found = find_adapter(module)
            if isinstance(found, str):
                report.reasons[name] = found
            else:
                module.__class__ = adapted_class(found, type(module))
        if isinstance(module, Block):
            report.fused.append(name)
    if skipping := _skipping_layers(model):
        report.reasons |= dict.fromkeys(skipping, _FAST_PATH)
        _warn(_FAST_PATH, skipping)
    if channels_last:
        _put_channels_last(model)
    return report


def restore(model: ModuleT) -> ModuleT:
    """Undoes `accelerate` or `convert`, in place."""
    originals = {ours: theirs for theirs, ours in TWINS.items()}
    for module in model.modules():
        if isinstance(module, Adapted) or type(module) in originals:
            for name in OWN_ATTRIBUTES if isinstance(module, Layer) else ():
                vars(module).pop(name, None)
            module.__class__ = originals.get(type(module)) or module._original_class  # type: ignore
        if strides := vars(module).pop("_original_strides", None):
            weight = module.get_parameter("weight")
            weight.data = weight.data.new_empty_strided(weight.shape, strides).copy_(weight.data)
    return model
