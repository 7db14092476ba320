"""All of a call apart from its tensors, and the names of those."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from ..._calls import Norm

OptionalTensor = torch.Tensor | None

#: A norm's `inputs` are always these, in this order. All but the last have a gradient.
INPUTS = ("x", "scale", "bias", "residual", "addend", "lengths")
GRADIENTS = ("dx", "dscale", "dbias", "dresidual", "daddend")
FORWARD_INPUTS = (*INPUTS, "running_mean", "running_variance", "moments")

DTYPE_NAMES = {
    torch.float32: "float32",
    torch.float16: "float16",
    torch.bfloat16: "bfloat16",
    torch.float64: "float64",
}

#: The tuned kernels take no smaller one. F.normalize divides by the larger of a length and 1e-12,
#: which differs from this epsilon only where all of a vector is below 1e-7.
LEAST_EPSILON = 1e-20


def rms_epsilon(eps: float | None, dtype: torch.dtype) -> float:
    """PyTorch's default is the spacing of the type that it computes in."""
    return (2.0**-52 if dtype == torch.float64 else 2.0**-23) if eps is None else float(eps)


Lengths = torch.Tensor | Sequence[int] | None


def as_lengths(lengths: Lengths, x: torch.Tensor) -> torch.Tensor | None:
    """Gives dense int64 on the device of x. Values on a GPU are not read, which would wait."""
    if lengths is None:
        return None
    if x.dim() < 3:
        raise ValueError(f"lengths is for an input with a spatial axis, and this is {x.shape}")
    # The CPU's kernels check a tensor themselves, and one that is being traced has no values.
    if isinstance(lengths, torch.Tensor):
        readable = lengths.is_cpu and x.is_cuda and not torch.compiler.is_compiling()
        listed = lengths.flatten().tolist() if readable else []
    else:
        listed = list(lengths)
    if any(not 0 <= one <= x.shape[2] for one in listed):
        raise ValueError(f"lengths is {lengths}; expected each to be 0 to {x.shape[2]}")
    tensor = torch.as_tensor(lengths, device=x.device)
    if tensor.numel() and (tensor.is_floating_point() or tensor.dtype == torch.bool):
        raise TypeError(f"lengths is {tensor.dtype}; expected whole numbers")
    if tensor.shape != x.shape[:1]:
        raise ValueError(f"lengths has shape {tensor.shape}; expected one for each of {x.shape[0]}")
    return tensor.long().contiguous()


class Settings(NamedTuple):
    """These are plain values, so that they can key a cache and pass through an operator.

    Exported programs hold them in this order, so a new one comes last.
    """

    #: The key of a Client or a Local, or "" for the default client.
    client: str
    kind: str
    epsilon: float
    #: The type of y.
    dtype: torch.dtype
    groups: int = 0
    #: For layer and RMS norm: so many last axes, or 0 for axis 1.
    last_axes: int = 0
    #: Whether the running statistics normalize x, and are not updated.
    frozen: bool = False
    momentum: float = 0.0
    activation: str = "none"
    alpha: float = 0.01
    #: Whether y is channels-last even if x is not.
    channels_last: bool = False
    scale_offset: float = 0.0
    #: Whether the call also gives x + addend.
    sums: bool = False
    #: Whether y is contiguous even if x is channels-last.
    contiguous: bool = False
    #: The name of the process group whose ranks share the statistics, or "".
    group: str = ""
    #: Whether the backward pass gets y in the place of the residual.
    from_y: bool = False

    @property
    def backward_inputs(self) -> tuple[str, ...]:
        fourth = "saved_y" if self.from_y else "residual"
        return (*INPUTS[:3], fourth, *INPUTS[4:], "saved_mean", "saved_inv_variance", "dy", "dsum")

    @property
    def axes(self) -> tuple[int, ...] | None:
        if self.kind not in ("layer", "rms"):
            return None
        return tuple(range(-self.last_axes, 0)) or (1,)

    def without_momentum(self) -> "Settings":
        """A momentum may change at each step, so it must key no cache."""
        return self._replace(momentum=0.0) if self.momentum else self

    def to_norm(self, dtype: torch.dtype) -> Norm:
        """`dtype` is that of the outputs which have the shape of x."""
        fields: dict[str, Any] = {
            "kind": self.kind,
            "groups": self.groups,
            "axes": self.axes,
            "epsilon": self.epsilon,
            "mode": "inference" if self.frozen else "training",
            "momentum": self.momentum,
            "activation": None if self.activation == "none" else self.activation,
            "activation_alpha": self.alpha if self.activation == "leaky_relu" else None,
            "output_dtype": DTYPE_NAMES[dtype],
            "scale_offset": self.scale_offset or None,
        }
        return Norm(**fields)


def gradient_dtype(x: torch.Tensor, residual: OptionalTensor) -> torch.dtype:
    """dx and dresidual share a type, in which neither may lose precision."""
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)


def memory_format(settings: Settings, x: torch.Tensor) -> torch.memory_format:
    """As in PyTorch, y is contiguous, unless x is an image or a volume with its channels last."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    if x.dim() not in formats or settings.last_axes or settings.contiguous:
        return torch.contiguous_format
    if settings.channels_last or (x.stride(1) == 1 and x.stride(-1) != 1):
        return formats[x.dim()]
    return torch.contiguous_format


def output_strides(settings: Settings, x: torch.Tensor, backward: bool) -> tuple[int, ...]:
    """The strides of y or, backward, of dx, which is laid out like x."""
    layout = torch.preserve_format if backward else memory_format(settings, x)
    return torch.empty_like(x, device="meta", memory_format=layout).stride()
