"""A norm and what surrounds it in one call, for people who write their own models.

Each function takes the arguments of its namesake in torch.nn.functional, and gives

    activation(norm(input + addend) + residual)

With `return_sum`, it gives a pair of that and input + addend. The keyword arguments are those of
Fusion. Autocast has no effect on these functions.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, get_args

import torch

from .._calls import ActivationName
from .._client import Client
from .._local import Local
from .._operations import last_axes
from ._operator.autograd import normalize, route
from ._operator.settings import Lengths, OptionalTensor, Settings, as_lengths, rms_epsilon

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["batch_norm", "group_norm", "instance_norm", "layer_norm", "rms_norm"]

_ACTIVATIONS = get_args(ActivationName)


class Fusion(TypedDict, total=False):
    #: A tensor of the input's rank, whose extents are the input's or 1. The sum is rounded to the
    #: input's type.
    addend: OptionalTensor
    return_sum: bool
    #: For batch, group and instance norm: how much of each sample's axis 2 is not padding.
    lengths: Lengths
    #: A number that is added to the weight.
    scale_offset: float
    #: A tensor of the input's shape.
    residual: OptionalTensor
    activation: ActivationName | None
    #: Leaky ReLU's slope below 0. The default is 0.01.
    alpha: float
    #: The output's type. The default is the input's.
    dtype: torch.dtype | None
    #: The default runs in this process.
    client: Client | Local | None
    #: For batch, group and instance norm: its ranks each hold a part, and share the statistics.
    process_group: "torch.distributed.ProcessGroup | None"


def _fused(
    kind: str,
    eps: float,
    fields: dict[str, Any],
    x: torch.Tensor,
    weight: OptionalTensor,
    bias: OptionalTensor,
    running: tuple[OptionalTensor, OptionalTensor] = (None, None),
    /,
    *,
    addend: OptionalTensor = None,
    return_sum: bool = False,
    lengths: Lengths = None,
    scale_offset: float = 0.0,
    residual: OptionalTensor = None,
    activation: str | None = None,
    alpha: float = 0.01,
    dtype: torch.dtype | None = None,
    client: Client | Local | None = None,
    process_group: Any = None,
) -> Any:
    if activation is not None and activation not in _ACTIVATIONS:
        raise ValueError(f"activation is {activation!r}; expected one of {', '.join(_ACTIVATIONS)}")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"residual has shape {residual.shape}; expected the input's, {x.shape}")
    if addend is not None and (
        addend.dim() != x.dim()
        or any(own != 1 and own != whole for own, whole in zip(addend.shape, x.shape, strict=True))
    ):
        raise ValueError(
            f"addend has shape {addend.shape}; expected on each axis 1 or the extent in {x.shape}"
        )
    if return_sum and addend is None:
        raise ValueError("return_sum is set and addend is None; expected a tensor to add")
    if scale_offset and weight is None:
        raise ValueError(f"scale_offset is {scale_offset} and weight is None; expected a weight")
    if kind in ("layer", "rms") and (lengths is not None or process_group is not None):
        name = "lengths" if process_group is None else "process_group"
        raise ValueError(f"{name} was given; {kind} norm does not use it")
    shares = process_group is not None and not fields.get("frozen")
    if shares and lengths is not None and kind != "batch":
        raise ValueError(f"lengths was given; a synchronized {kind} norm takes none")
    if fields.get("frozen") and (running[0] is None or running[1] is None):
        raise ValueError(
            "running_mean and running_var are needed unless the input's statistics are used"
        )
    if not x.is_floating_point():
        raise TypeError(f"the input is {x.dtype}; expected a float type")
    settings = Settings(
        "local" if client is None else client._key,
        kind,
        float(eps),
        dtype=dtype or x.dtype,
        activation=activation or "none",
        alpha=float(alpha),
        scale_offset=float(scale_offset),
        sums=return_sum,
        group=process_group.group_name if shares else "",
        **fields,
    )
    inputs = (x, weight, bias, residual, addend)
    way = route(settings.client, inputs + running)
    outputs = normalize(way, settings, (*inputs, as_lengths(lengths, x)), *running)
    return outputs if return_sum else outputs[0]


def batch_norm(
    input: torch.Tensor,
    running_mean: OptionalTensor,
    running_var: OptionalTensor,
    weight: OptionalTensor = None,
    bias: OptionalTensor = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **fusion: "Unpack[Fusion]",
) -> Any:
    fields = {"frozen": not training, "momentum": float(momentum)}
    return _fused("batch", eps, fields, input, weight, bias, (running_mean, running_var), **fusion)


def instance_norm(
    input: torch.Tensor,
    running_mean: OptionalTensor = None,
    running_var: OptionalTensor = None,
    weight: OptionalTensor = None,
    bias: OptionalTensor = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    **fusion: "Unpack[Fusion]",
) -> Any:
    fields = {"frozen": not use_input_stats, "momentum": float(momentum)}
    return _fused(
        "instance", eps, fields, input, weight, bias, (running_mean, running_var), **fusion
    )


def group_norm(
    input: torch.Tensor,
    num_groups: int,
    weight: OptionalTensor = None,
    bias: OptionalTensor = None,
    eps: float = 1e-5,
    **fusion: "Unpack[Fusion]",
) -> Any:
    return _fused("group", eps, {"groups": num_groups}, input, weight, bias, **fusion)


def layer_norm(
    input: torch.Tensor,
    normalized_shape: int | Sequence[int],
    weight: OptionalTensor = None,
    bias: OptionalTensor = None,
    eps: float = 1e-5,
    **fusion: "Unpack[Fusion]",
) -> Any:
    """Here weight and bias may have any shape that broadcasts to the input's."""
    fields = {"last_axes": len(last_axes(input.shape, normalized_shape))}
    return _fused("layer", eps, fields, input, weight, bias, **fusion)


def rms_norm(
    input: torch.Tensor,
    normalized_shape: int | Sequence[int],
    weight: OptionalTensor = None,
    eps: float | None = None,
    **fusion: "Unpack[Fusion]",
) -> Any:
    """Here weight may have any shape that broadcasts to the input's."""
    fields = {"last_axes": len(last_axes(input.shape, normalized_shape))}
    return _fused("rms", rms_epsilon(eps, input.dtype), fields, input, weight, None, **fusion)
