"""Takes a norm to autograd, to the registered operators or to PyTorch's own, as the call needs."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, cast

import torch
import torch.distributed as dist
from torch.autograd import forward_ad

from . import composite, passes
from .passes import OptionalTensor, Outputs
from .registered import backward_operator, forward_operator
from .settings import DTYPE_NAMES, Settings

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
            if one.is_neg() or passes.is_local(client):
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


def save(
    ctx: Any, inputs: Sequence[Any], total: OptionalTensor, *statistics: OptionalTensor
) -> None:
    """Keeps the BACKWARD_INPUTS that come before dy."""
    x, weight, bias, residual, addend, lengths = inputs
    # The gradient of such an addend is dx, and the sum can take the place of it and of x.
    ctx.whole_addend = addend is not None and addend.shape == x.shape
    if total is not None:
        ctx.set_materialize_grads(False)
        if ctx.whole_addend:
            x, addend = total, None
    ctx.save_for_backward(x, weight, bias, residual, addend, lengths, *statistics)


def needed_gradients(ctx: Any) -> list[bool]:
    needed = list(ctx.needs_input_grad[:5])
    if ctx.whole_addend:
        needed[0], needed[4] = needed[0] or needed[4], False
    return needed


def _differentiable_gradients(
    ctx: Any, tensors: Sequence[OptionalTensor], needed: Sequence[bool]
) -> list[OptionalTensor]:
    keeps_history = torch.is_grad_enabled()
    dy, dsum = tensors[8:]
    with torch.enable_grad():
        # Aliases keep each gradient to its own path, even if one input was computed from another.
        inputs = [None if one is None else one.view_as(one) for one in tensors[:6]]
        if needed[0] and inputs[0] is not None and not inputs[0].requires_grad:
            # Only the addend needs this gradient.
            inputs[0].requires_grad_()
        y, total = composite.differentiable(ctx.settings, inputs, tensors[6:8], ctx.group)
    outputs: list[Any] = [y, total] if dsum is not None and total.requires_grad else [y]
    arriving: list[Any] = [dy, dsum][: len(outputs)]
    wanted = cast(list[torch.Tensor], list(itertools.compress(inputs, needed)))
    results = iter(torch.autograd.grad(outputs, wanted, arriving, create_graph=keeps_history))
    return [next(results) if one else None for one in needed]


def gradients(
    ctx: Any, saved: Sequence[Any], dy: OptionalTensor, dsum: OptionalTensor
) -> list[OptionalTensor]:
    """Those of the inputs that have one, from what `save` kept."""
    settings, needed = ctx.settings, needed_gradients(ctx)
    if dy is None:
        dy = torch.zeros_like(saved[0], dtype=settings.dtype)
    tensors = (*saved, dy, dsum)
    way = route(settings.client, (*tensors[:5], *tensors[6:]))
    # Under create_graph the gradients need a history, which the kernels' results lack.
    if torch.is_grad_enabled() or way == "pytorch":
        results = _differentiable_gradients(ctx, tensors, needed)
    elif way == "kernels" or ctx.group is not None:
        results = passes.backward(settings, tensors, ctx.group, needed)
    else:
        given = backward_operator(*tensors, needed, *settings)
        results = [result if one else None for result, one in zip(given, needed, strict=True)]
    return [*results[:4], results[0 if ctx.whole_addend else 4]]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Outputs:
        *inputs, (settings, running_mean, running_var, group) = arguments
        y, total, mean, inv_variance = passes.forward(
            settings, inputs, running_mean, running_var, group, saves=True
        )
        save(ctx, inputs, total, mean, inv_variance)
        ctx.settings, ctx.group = settings, group
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: OptionalTensor, dsum: OptionalTensor) -> tuple[OptionalTensor, ...]:
        return *gradients(ctx, ctx.saved_tensors, dy, dsum), None, None


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    settings = Settings(*inputs[8:])
    ctx.settings, ctx.group = settings, None
    _, total, mean, inv_variance, *_ = output
    statistics = None if settings.kind == "rms" else mean, inv_variance
    save(ctx, inputs[:6], total if settings.sums else None, *statistics)
    ctx.mark_non_differentiable(*output[2 if settings.sums else 1 :])


def _operator_gradients(
    ctx: Any, dy: OptionalTensor, dsum: OptionalTensor, *_unused: Any
) -> tuple[OptionalTensor, ...]:
    results = gradients(ctx, ctx.saved_tensors, dy, dsum if ctx.settings.sums else None)
    return *results, *[None] * (len(ctx.needs_input_grad) - len(results))


forward_operator.register_autograd(_operator_gradients, setup_context=_save_for_operator)


def normalize(
    way: Route,
    settings: Settings,
    inputs: tuple[OptionalTensor, ...],
    running_mean: OptionalTensor = None,
    running_var: OptionalTensor = None,
    group: dist.ProcessGroup | None = None,
) -> Outputs:
    """`inputs` are the INPUTS of passes.py. An operator cannot take a `group`."""
    if way == "pytorch":
        y, total = composite.fallback(settings, inputs, running_mean, running_var, group)
    elif way == "operator":
        y, total, _, _, *new = forward_operator(*inputs, running_mean, running_var, *settings)
        if running_mean is not None and running_var is not None and not settings.frozen:
            running_mean.copy_(new[0])
            running_var.copy_(new[1])
    elif torch.is_grad_enabled() and any(one is not None and one.requires_grad for one in inputs):
        y, total = _Normalize.apply(*inputs, (settings, running_mean, running_var, group))
    else:
        return passes.forward(settings, inputs, running_mean, running_var, group, saves=False)[:2]
    return y, total if settings.sums else None
