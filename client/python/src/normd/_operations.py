"""The calls that blocking clients, asyncio clients, streams and Local all have."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from ._arrays import as_input
from ._calls import Arguments, Call, Norm, Places, Result
from ._tensors import Array, Handle, Tensor

if TYPE_CHECKING:
    from typing_extensions import Unpack

# How an array and a Result come back: as they are, as a future or as an awaitable.
ArrayT = TypeVar("ArrayT")
ResultT = TypeVar("ResultT")
Lengths = Sequence[int] | Array | None


def last_axes(shape: Sequence[int], normalized_shape: int | Sequence[int]) -> range:
    wanted = (
        (normalized_shape,)
        if isinstance(normalized_shape, int | np.integer)
        else tuple(normalized_shape)
    )
    if not wanted or tuple(shape[-len(wanted) :]) != wanted:
        raise ValueError(
            f"normalized_shape is {wanted}; expected the last extents of {tuple(shape)}"
        )
    return range(-len(wanted), 0)


def rms_epsilon(eps: float | None, float64: bool) -> float:
    """PyTorch's default is the spacing of the type that it computes in."""
    return float(np.finfo(np.float64 if float64 else np.float32).eps) if eps is None else eps


class Operations(ABC, Generic[ArrayT, ResultT]):
    """The five norms take the arguments of torch.nn.functional's, and `out` for y.

    Every call also takes `timeout` and `request_id`, which Arguments describes. Batch, group and
    instance norm take `lengths`, which says how much of each sample's axis 2 is not padding.
    """

    @abstractmethod
    def _call(
        self, method: str, norm: Norm, arguments: dict[str, Any], pick: Callable[[Result], object]
    ) -> Any:
        """Makes the call, and gives pick(result) in this client's way."""

    @abstractmethod
    def _describe(self, x: Any, name: str = "x") -> tuple[Sequence[int], str]:
        """The shape of a tensor, and the name of its type."""

    def _result(self, method: str, norm: Norm, x: Tensor, **arguments: Any) -> ResultT:
        result: ResultT = self._call(method, norm, {"x": x, **arguments}, lambda result: result)
        return result

    def _array(self, method: str, name: str, norm: Norm, x: Tensor, **arguments: Any) -> ArrayT:
        array: ArrayT = self._call(
            method, norm, {"x": x, **arguments}, lambda result: result.arrays[name]
        )
        return array

    def forward(self, norm: Norm, x: Tensor, **arguments: "Unpack[Arguments]") -> ResultT:
        return self._result("Forward", norm, x, **arguments)

    def backward(
        self, norm: Norm, x: Tensor, dy: Tensor, **arguments: "Unpack[Arguments]"
    ) -> ResultT:
        return self._result("Backward", norm, x, dy=dy, **arguments)

    def moments(
        self,
        norm: Norm,
        x: Tensor,
        *,
        addend: Tensor | None = None,
        lengths: Lengths = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> ArrayT:
        """This rank's share of a synchronized norm's statistics."""
        rest = {"addend": addend, "lengths": lengths, "timeout": timeout, "request_id": request_id}
        return self._array("ComputeMoments", "moments", norm, x, **rest)

    def gradient_sums(
        self, norm: Norm, x: Tensor, dy: Tensor, **arguments: "Unpack[Arguments]"
    ) -> ArrayT:
        """Likewise of its gradient."""
        return self._array("ComputeGradientSums", "gradient_sums", norm, x, dy=dy, **arguments)

    def _y(
        self,
        norm: Norm,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        out: Array | None,
        timeout: float | None,
        request_id: str | None,
        running: tuple[Tensor | None, Tensor | None] = (None, None),
        lengths: Lengths = None,
    ) -> ArrayT:
        if norm.mode == "inference" and any(tensor is None for tensor in running):
            raise ValueError(
                "running_mean and running_var are needed unless the input's statistics are used"
            )
        targets: dict[str, Any] = {} if out is None else {"y": out}
        sent = {"running_mean": running[0], "running_variance": running[1]}
        for name, tensor in sent.items():
            if norm.mode == "training" and tensor is not None and not isinstance(tensor, Handle):
                if not hasattr(tensor, "__dlpack__"):
                    raise TypeError(f"{name} is updated in place; expected an array or a Handle")
                targets[name] = tensor
        arguments = {
            "x": x,
            "scale": weight,
            "bias": bias,
            "lengths": lengths,
            "out": targets,
            "outputs": list({"y": None, **targets}),
            "timeout": timeout,
            "request_id": request_id,
            **sent,
        }
        y: ArrayT = self._call("Forward", norm, arguments, lambda result: result.arrays["y"])
        return y

    def _check_parameters(self, axes: range, **parameters: Tensor | None) -> None:
        """The kernels would broadcast these over the other axes too, which PyTorch refuses."""
        for name, tensor in parameters.items():
            shape = () if tensor is None else tuple(self._describe(tensor, name)[0])
            if any(extent != 1 for extent in shape[: -len(axes)]):
                raise ValueError(f"{name} has shape {shape}; expected normalized_shape")

    def batch_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
        *,
        lengths: Lengths = None,
        out: Array | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> ArrayT:
        """In training, updates the running statistics in place."""
        norm = Norm(
            "batch", epsilon=eps, momentum=momentum, mode="training" if training else "inference"
        )
        return self._y(
            norm,
            input,
            weight,
            bias,
            out,
            timeout,
            request_id,
            (running_mean, running_var),
            lengths,
        )

    def instance_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
        *,
        lengths: Lengths = None,
        out: Array | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> ArrayT:
        """With `use_input_stats`, updates any running statistics in place."""
        norm = Norm(
            "instance",
            epsilon=eps,
            momentum=momentum,
            mode="training" if use_input_stats else "inference",
        )
        return self._y(
            norm,
            input,
            weight,
            bias,
            out,
            timeout,
            request_id,
            (running_mean, running_var),
            lengths,
        )

    def group_norm(
        self,
        input: Tensor,
        num_groups: int,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        *,
        lengths: Lengths = None,
        out: Array | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> ArrayT:
        return self._y(
            Norm("group", groups=num_groups, epsilon=eps),
            input,
            weight,
            bias,
            out,
            timeout,
            request_id,
            lengths=lengths,
        )

    def layer_norm(
        self,
        input: Tensor,
        normalized_shape: int | Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        *,
        out: Array | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> ArrayT:
        axes = last_axes(self._describe(input)[0], normalized_shape)
        self._check_parameters(axes, weight=weight, bias=bias)
        return self._y(
            Norm("layer", axes=axes, epsilon=eps), input, weight, bias, out, timeout, request_id
        )

    def rms_norm(
        self,
        input: Tensor,
        normalized_shape: int | Sequence[int],
        weight: Tensor | None = None,
        eps: float | None = None,
        *,
        out: Array | None = None,
        timeout: float | None = None,
        request_id: str | None = None,
    ) -> ArrayT:
        shape, dtype = self._describe(input)
        epsilon = rms_epsilon(eps, dtype == "float64")
        axes = last_axes(shape, normalized_shape)
        self._check_parameters(axes, weight=weight)
        return self._y(
            Norm("rms", axes=axes, epsilon=epsilon), input, weight, None, out, timeout, request_id
        )


class RemoteOperations(Operations[ArrayT, ResultT]):
    _places: Places

    @abstractmethod
    def _run(self, call: Call, pick: Callable[[Result], object]) -> Any: ...

    def _call(
        self, method: str, norm: Norm, arguments: dict[str, Any], pick: Callable[[Result], object]
    ) -> Any:
        return self._run(Call(method, norm, arguments, self._places), pick)

    def _describe(self, x: Any, name: str = "x") -> tuple[Sequence[int], str]:
        tensor = as_input(x, name)
        return tensor.shape, tensor.dtype.name
