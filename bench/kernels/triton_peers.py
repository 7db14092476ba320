"""The time of FLA's and Liger-Kernel's layer and RMS norms."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from layer import Layer, time_gpu
from torch_peers import calls_of

# Both keep a whole row in one block's registers.
WIDEST_ROW = 16384
EPSILON = 1e-5


def _fla(layer: Layer, x: torch.Tensor, addend: Any, scale: Any, bias: Any, *_running: Any) -> Any:
    module, is_rms = importlib.import_module("fla.modules.norm.layernorm"), layer.kind == "rms"
    return module.layer_norm(
        x, scale, None if is_rms else bias, addend, EPSILON, layer.skip, is_rms_norm=is_rms
    )


def _liger(
    layer: Layer, x: torch.Tensor, addend: Any, scale: Any, bias: Any, *_running: Any
) -> Any:
    """Liger-Kernel fuses the add with RMS norm, and leaves that before a layer norm to PyTorch."""
    operators = importlib.import_module("liger_kernel.ops")
    # Backward runs more than once, so it must not write over dy.
    rest = (EPSILON, 0.0, "llama", False)
    if layer.kind == "rms" and layer.skip:
        return operators.LigerFusedAddRMSNormFunction.apply(x, addend, scale, *rest)
    if layer.kind == "rms":
        return operators.LigerRMSNormFunction.apply(x, scale, *rest)
    total = x + addend if layer.skip else x
    y = operators.LigerLayerNormFunction.apply(total, scale, bias, EPSILON)
    return (y, total) if layer.skip else y


LIBRARIES: dict[str, Callable[..., Any]] = {"fla": _fla, "liger": _liger}


def _suits(layer: Layer) -> bool:
    plain = layer.variant in ("", "qk") and not layer.activation
    return layer.reduces_last_axis and plain and layer.shape[-1] <= WIDEST_ROW


def on_gpu(library: str, layer: Layer, backward: bool) -> float | None:
    if not _suits(layer):
        return None
    function = functools.partial(LIBRARIES[library], layer)
    return time_gpu(calls_of(layer, backward, "cuda", function, layer.sets(backward)))


def warm_up(layer: Layer) -> None:
    for function in LIBRARIES.values() if _suits(layer) else ():
        calls_of(layer, True, "cuda", functools.partial(function, layer), 1)[0]()
