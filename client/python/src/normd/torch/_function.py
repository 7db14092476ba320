"""Takes a norm to autograd, to the registered operators or to PyTorch's own, as the call needs."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch.autograd import forward_ad

from . import _composite, _passes
from ._operators import backward_operator, forward_operator
from ._passes import OptionalTensor
from ._settings import DTYPE_NAMES, Settings

Route = Literal["kernels", "operator", "pytorch"]

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TRACED = (
    *_PLAIN,
    torch._subclasses.FakeTensor,
    torch._subclasses.functional_tensor.FunctionalTensor,
)


def is_plain_eager() -> bool:
    """Whether nothing at all is compiling, tracing or transforming this thread's calls."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_torch_function_mode_enabled()
    )


def route(client: str, tensors: Sequence[OptionalTensor]) -> Route:
    """The kernels work on memory, behind the back of whatever traces or transforms a model.

    So a call that is traced becomes an operator, and one that is transformed is left to PyTorch.
    """
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "pytorch"
    if torch.compiler.is_compiling():
        traceable = all(one is None or _is_traceable(one) for one in tensors)
        return "operator" if traceable and not torch.onnx.is_in_onnx_export() else "pytorch"
    if torch._C._is_tracing():
        return "pytorch"
    traced = torch._C._len_torch_dispatch_stack() > 0 or (
        torch._C._is_torch_function_mode_enabled()
        and torch._ops._len_torch_dispatch_stack_pre_dispatch() > 0
    )
    for one in tensors:
        if one is None or (type(one) in _PLAIN and _is_in_memory(one)):
            continue
        if not _is_traceable(one) or not torch._C._has_storage(one):
            return "pytorch"
        if type(one) in _PLAIN and not one.is_meta:
            # A server takes tensors from any device, through the host.
            if one.is_neg() or _passes.is_local(client):
                return "pytorch"
        else:
            traced = True
    return "operator" if traced else "kernels"


def _is_in_memory(tensor: torch.Tensor) -> bool:
    return (
        (tensor.is_cuda or tensor.is_cpu)
        and tensor.dtype in DTYPE_NAMES
        and torch._C._has_storage(tensor)
        and not (tensor.is_nested or tensor.is_neg())
    )


def _is_traceable(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in _TRACED
        and tensor.dtype in DTYPE_NAMES
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def _differentiable_gradients(
    ctx: Any, saved: Sequence[OptionalTensor], dy: torch.Tensor, needed: Sequence[bool]
) -> list[OptionalTensor]:
    keeps_history = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep each gradient to its own path, even if one input was computed from another.
        inputs = [None if one is None else one.view_as(one) for one in saved[:4]]
        y = _composite.differentiable(ctx.settings, inputs, saved[4:], ctx.group)
    wanted = cast(list[torch.Tensor], list(itertools.compress(inputs, needed)))
    results = iter(torch.autograd.grad(y, wanted, dy, create_graph=keeps_history))
    return [next(results) if one else None for one in needed]


def gradients(ctx: Any, saved: Sequence[Any], dy: torch.Tensor) -> list[OptionalTensor]:
    """Those of x, weight, bias and residual, which were saved before the two statistics."""
    settings = ctx.settings
    needed = list(ctx.needs_input_grad[:4])
    way = route(settings.client, (dy, *saved))
    # Under create_graph the gradients need a history, which the kernels' results lack.
    if torch.is_grad_enabled() or way == "pytorch":
        return _differentiable_gradients(ctx, saved, dy, needed)
    if way == "kernels" or ctx.group is not None:
        return _passes.backward(settings, saved[:4], saved[4], saved[5], dy, ctx.group, needed)
    results = backward_operator(*saved, dy, needed, *settings)
    return [result if one else None for result, one in zip(results, needed, strict=True)]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        *inputs, (settings, running_mean, running_var, group) = arguments
        y, mean, inv_variance = _passes.forward(
            settings, inputs, running_mean, running_var, group, saves=True
        )
        ctx.save_for_backward(*inputs, mean, inv_variance)
        ctx.settings, ctx.group = settings, group
        return y

    @staticmethod
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[OptionalTensor, ...]:
        return *gradients(ctx, ctx.saved_tensors, dy), None


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.settings, ctx.group = Settings(*inputs[6:]), None
    _, mean, inv_variance, *_ = output
    ctx.save_for_backward(*inputs[:4], None if ctx.settings.kind == "rms" else mean, inv_variance)
    ctx.mark_non_differentiable(*output[1:])


def _operator_gradients(ctx: Any, dy: torch.Tensor, *_unused: Any) -> tuple[OptionalTensor, ...]:
    return *gradients(ctx, ctx.saved_tensors, dy), *[None] * (len(ctx.needs_input_grad) - 4)


forward_operator.register_autograd(_operator_gradients, setup_context=_save_for_operator)


def normalize(
    way: Route,
    settings: Settings,
    inputs: tuple[OptionalTensor, ...],
    running_mean: OptionalTensor = None,
    running_var: OptionalTensor = None,
    group: dist.ProcessGroup | None = None,
) -> torch.Tensor:
    """`inputs` are x, weight, bias and residual, and only the kernels can take a `group`."""
    if way == "pytorch":
        return _composite.fallback(settings, inputs, running_mean, running_var)
    if way == "operator":
        y, _, _, new_mean, new_var = forward_operator(*inputs, running_mean, running_var, *settings)
        if running_mean is not None and running_var is not None and not settings.frozen:
            running_mean.copy_(new_mean)
            running_var.copy_(new_var)
        return cast(torch.Tensor, y)
    if torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in inputs):
        rest = (settings, running_mean, running_var, group)
        return cast(torch.Tensor, _Normalize.apply(*inputs, rest))
    return _passes.forward(settings, inputs, running_mean, running_var, group, saves=False)[0]
