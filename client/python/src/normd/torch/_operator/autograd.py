"""Takes a norm to autograd, to the registered operators or to PyTorch's own, as the call needs."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal, cast

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from . import composite, native, passes
from .registered import backward_operator, forward_operator
from .settings import DTYPE_NAMES, OptionalTensor, Settings, gradient_dtype

Route = Literal["kernels", "operator", "pytorch"]

#: y, and x + addend if the settings ask for it.
Outputs = tuple[torch.Tensor, OptionalTensor]

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_TRACED = (
    *_PLAIN,
    torch._subclasses.FakeTensor,
    torch._subclasses.functional_tensor.FunctionalTensor,
)


def is_transformed() -> bool:
    """Whether something records or rewrites this thread's calls, and knows only PyTorch's own."""
    return bool(
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch._C._is_tracing()
    )


def route(client: str, tensors: Sequence[OptionalTensor]) -> Route:
    """The kernels work on memory, behind the back of whatever traces or transforms a model.

    So a call that is traced becomes an operator, and one that is transformed is left to PyTorch.
    """
    given = [one for one in tensors if one is not None]
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return "pytorch"
    if not all(map(_is_traceable, given)):
        return "pytorch"
    if torch.compiler.is_compiling():
        return "pytorch" if torch.onnx.is_in_onnx_export() else "operator"
    real = [one for one in given if type(one) in _PLAIN and not one.is_meta]
    if is_transformed() or not all(_is_readable(one, client) for one in real):
        return "pytorch"
    modes = torch._C._len_torch_dispatch_stack() or get_proxy_mode()
    return "operator" if modes or len(real) < len(given) else "kernels"


def _is_readable(tensor: torch.Tensor, client: str) -> bool:
    if not torch._C._has_storage(tensor) or tensor.is_neg() or tensor._is_zerotensor():
        return False
    # A server takes tensors from any device, through the host.
    placed = tensor.is_cuda or tensor.is_cpu or not passes.is_local(client)
    return placed and tensor.data_ptr() % tensor.itemsize == 0


def _is_traceable(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in _TRACED
        and tensor.dtype in DTYPE_NAMES
        and tensor.layout == torch.strided
        and not tensor.is_nested
    )


def needs_x(settings: Settings, x: torch.Tensor, weight: OptionalTensor) -> bool:
    """With frozen statistics, x matters only to the weight's gradient and to a slope."""
    trains_weight = weight is not None and weight.requires_grad
    plain = settings.activation in ("none", "relu") and x.dtype == settings.dtype
    return not settings.frozen or trains_weight or not plain or settings.sums


def _save(
    ctx: Any,
    inputs: Sequence[Any],
    y: torch.Tensor,
    total: OptionalTensor,
    *statistics: OptionalTensor,
) -> None:
    """Keeps the `backward_inputs` that come before dy, as far as the gradients need them."""
    x, weight, bias, residual, addend, lengths = inputs
    settings, dtype = ctx.settings, gradient_dtype(x, residual)
    # The gradient of such an addend is dx, and the sum can take the place of it and of x.
    ctx.whole_addend = addend is not None and addend.shape == x.shape
    if total is not None:
        ctx.set_materialize_grads(False)
        if ctx.whole_addend:
            x, addend = total, None
    keeps_x = needs_x(settings, x, weight)
    # The next layer keeps y anyway. PyTorch's ReLU does too, so no model overwrites it.
    if settings.activation == "relu" and (residual is not None or not keeps_x):
        if gradient_dtype(x, y) == dtype:
            ctx.settings, residual = settings._replace(from_y=True), y
        else:
            keeps_x = True
    elif settings.activation == "none" and dtype == x.dtype:
        residual = None
    ctx.keeps_x = keeps_x
    ctx.save_for_backward(
        x if keeps_x else None, weight, bias, residual, addend, lengths, *statistics
    )


def _differentiable_gradients(
    ctx: Any, tensors: Sequence[OptionalTensor], needed: Sequence[bool]
) -> list[OptionalTensor]:
    keeps_history = torch.is_grad_enabled()
    settings, tensors = ctx.settings, list(tensors)
    dy, dsum = tensors[8:]
    assert dy is not None
    if settings.from_y and tensors[3] is not None:
        dy, tensors[3] = dy.masked_fill(tensors[3] <= 0, 0), None
        settings = settings._replace(activation="none")
    if not ctx.keeps_x:
        tensors[0] = torch.zeros_like(dy)
    if needed[3] and tensors[3] is None:
        tensors[3] = torch.zeros_like(dy)
    with torch.enable_grad():
        # Aliases keep each gradient to its own path, even if one input was computed from another.
        inputs = [None if one is None else one.view_as(one) for one in tensors[:6]]
        for one in itertools.compress(inputs, needed):
            # This is so for a stand-in, and for an x whose gradient only the addend needs.
            if one is not None and not one.requires_grad:
                one.requires_grad_()
        y, total = composite.differentiable(settings, inputs, tensors[6:8])
    outputs: list[Any] = [y, total] if dsum is not None and total.requires_grad else [y]
    arriving: list[Any] = [dy, dsum][: len(outputs)]
    wanted = cast(list[torch.Tensor], list(itertools.compress(inputs, needed)))
    results = iter(torch.autograd.grad(outputs, wanted, arriving, create_graph=keeps_history))
    return [next(results) if one else None for one in needed]


def _gradients(ctx: Any, dy: OptionalTensor, dsum: OptionalTensor) -> Sequence[OptionalTensor]:
    """Those of the first five inputs, from what `_save` kept."""
    settings, needed, saved = ctx.settings, ctx.needs_input_grad[:5], ctx.saved_tensors
    if not ctx.keeps_x:
        # The kernels ask for an x, but its values then count for nothing.
        saved = (saved[3] if settings.from_y else dy, *saved[1:])
    if ctx.whole_addend:
        needed = (needed[0] or needed[4], *needed[1:4], False)
    results = None
    # Under create_graph the gradients need a history, which the kernels' results lack.
    plain = not (
        torch.is_grad_enabled() or is_transformed() or torch._C._len_torch_dispatch_stack()
    )
    if plain and dy is not None and settings.client == "local" and not settings.group:
        key = (settings, needed, native.is_distributed())
        results = native.call(native.plan_backward, key, None, *saved, dy, dsum)
    results = results[1:6] if results else _gradients_by_route(ctx, saved, dy, dsum, needed)
    return (*results[:4], results[0]) if ctx.whole_addend else results


def _gradients_by_route(
    ctx: Any, saved: Sequence[Any], dy: OptionalTensor, dsum: OptionalTensor, needed: Sequence[bool]
) -> Sequence[OptionalTensor]:
    settings = ctx.settings
    # All ranks must take one route, even if one's gradient is zeros with no memory.
    if dy is None or dy._is_zerotensor():
        dy = torch.zeros_like(saved[0], dtype=settings.dtype)
    tensors = (*saved, dy, dsum)
    way = route(settings.client, (*tensors[:5], *tensors[6:]))
    if torch.is_grad_enabled() or way == "pytorch":
        return _differentiable_gradients(ctx, tensors, needed)
    if way == "kernels":
        return passes.backward(settings, tensors, needed)
    given = backward_operator(*tensors, list(needed), *settings)
    return [result if one else None for result, one in zip(given, needed, strict=True)]


class Recorded(torch.autograd.Function):
    """Gives a history to the outputs of a forward pass that has already run.

    It takes the five inputs that have a gradient, and then a tuple of all else.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Outputs:
        *inputs, (ctx.settings, lengths, y, total, mean, inv_variance) = arguments
        _save(ctx, (*inputs, lengths), y, total, mean, inv_variance)
        return y, total

    @staticmethod
    def backward(ctx: Any, dy: OptionalTensor, dsum: OptionalTensor) -> tuple[OptionalTensor, ...]:
        return *_gradients(ctx, dy, dsum), None


#: Function.apply spends as long on preparing for transforms, whose calls never come this way.
record: Any = super(torch.autograd.Function, Recorded).apply


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    settings = Settings(*inputs[8:])
    ctx.settings = settings.without_momentum()
    y, total, mean, inv_variance, *_ = output
    statistics = None if settings.kind == "rms" else mean, inv_variance
    _save(ctx, inputs[:6], y, total if settings.sums else None, *statistics)
    ctx.mark_non_differentiable(*output[2 if settings.sums else 1 :])


def _operator_gradients(
    ctx: Any, dy: OptionalTensor, dsum: OptionalTensor, *_unused: Any
) -> tuple[OptionalTensor, ...]:
    results = _gradients(ctx, dy, dsum if ctx.settings.sums else None)
    return *results, *[None] * (len(ctx.needs_input_grad) - len(results))


forward_operator.register_autograd(_operator_gradients, setup_context=_save_for_operator)


def normalize(
    way: Route,
    settings: Settings,
    inputs: tuple[OptionalTensor, ...],
    running_mean: OptionalTensor = None,
    running_var: OptionalTensor = None,
) -> Outputs:
    """`inputs` are the INPUTS of settings.py."""
    total: OptionalTensor
    if way == "pytorch":
        y, total = composite.fallback(settings, inputs, running_mean, running_var)
    elif way == "operator":
        y, total, _, _, *new = forward_operator(*inputs, running_mean, running_var, *settings)
        if running_mean is not None and running_var is not None and not settings.frozen:
            running_mean.copy_(new[0])
            running_var.copy_(new[1])
    else:
        records = torch.is_grad_enabled() and any(
            one is not None and one.requires_grad for one in inputs
        )
        with torch.no_grad():
            y, total, *saved = passes.forward(settings, inputs, running_mean, running_var, records)
        if records:
            rest = (settings.without_momentum(), inputs[5], y, total, *saved)
            y, total = record(*inputs[:5], rest)
    return y, total if settings.sums else None
