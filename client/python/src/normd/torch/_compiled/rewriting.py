"""Decides which norms normd takes, and replaces each with what surrounds it by one operator."""

import functools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx
from torch.utils._pytree import tree_leaves

from .._fusion import (
    ACTIVATIONS,
    Activation,
    drop_idle_dropouts,
    ending_of,
    is_call,
    sole_user,
    terms_of,
)
from .._operator.settings import LEAST_EPSILON, Settings, memory_format, rms_epsilon
from .finding import PRODUCTS, Norm, norm_at
from .nodes import arguments, can_wait, example, is_cast, is_plain_float, is_touched
from .recomputing import recomputable

_CONVOLUTIONS = (
    torch.conv1d,
    torch.conv2d,
    torch.conv3d,
    torch.conv_transpose1d,
    torch.conv_transpose2d,
    torch.conv_transpose3d,
)
# Autocast rounds the input of each of these to the type of its output.
_ROUNDING = (*_CONVOLUTIONS, torch.nn.functional.linear)

# A smaller norm takes the GPU less time than its call takes the host, and Inductor normalizes a
# shorter row in one pass.
LEAST_GPU_BYTES = 4 << 20
_LEAST_ROW = 1 << 15


@dataclass
class _Call(Norm):
    """A norm with all that has been joined to it."""

    #: The convolution whose bias is left to the norm.
    convolution: Any = None
    addend: Any = None
    residual: Any = None
    activation: Activation = Activation()
    #: What then multiplies or is added to each sample's channels, in order.
    modulation: tuple[tuple[Any, fx.Node], ...] = ()


def _size(extent: Any) -> int:
    """A dynamic size as it was first seen. Reading it so adds no guard."""
    return extent if isinstance(extent, int) else extent.node.hint or 0


def _why_left(norm: Norm) -> str | None:
    tensors = [one for one in (norm.x, norm.bias, *norm.factors) if torch.is_tensor(example(one))]
    x = example(norm.x)
    if not all(map(is_plain_float, tensors)) or not (x.is_cuda or x.is_cpu):
        return "the kernels do not take its tensors"
    if torch.is_tensor(example(norm.epsilon)) or (norm.kind == "instance" and norm.running):
        return "its epsilon is a tensor, or it is an instance norm with running statistics"
    if norm.frozen:
        return "with frozen statistics, Inductor fuses it into its neighbours"
    if x.is_cuda and x.dtype == torch.float64:
        return "the GPU has no tuned kernels for float64"
    if rms_epsilon(example(norm.epsilon), x.dtype) < LEAST_EPSILON:
        return "no tuned kernel takes so small an epsilon"
    shape = list(map(_size, x.shape))
    if math.prod(shape) * x.itemsize < (LEAST_GPU_BYTES if x.is_cuda else 1):
        return "it is too small to repay a call of its own"
    axes = range(x.dim() - norm.last_axes, x.dim()) if norm.last_axes else [1]
    in_rows = norm.kind in ("layer", "rms") and min(_size(x.stride(axis)) for axis in axes) == 1
    if in_rows and math.prod(shape[axis] for axis in axes) < _LEAST_ROW:
        return "Inductor is as fast on short rows"
    return None if _is_sound(norm) else "its steps have other users, or a write comes between them"


def _is_sound(norm: Norm) -> bool:
    inner, last = norm.nodes[:-1], norm.nodes[-1]
    closed = all(user in norm.nodes for node in inner for user in node.users)
    operands = tree_leaves(vars(replace(norm, nodes=[])))
    return closed and not any(one in inner for one in operands) and can_wait(norm.nodes, last)


def _same_shape(a: Any, b: Any) -> bool:
    return len(a) == len(b) and all(m == n for m, n in zip(a, b, strict=True))


def _with_cast_before(call: _Call) -> _Call | None:
    x: Any = call.x
    widens = is_cast(x) and example(x).itemsize >= 2 * example(x.args[0]).itemsize
    return replace(call, x=x.args[0], nodes=[x, *call.nodes]) if widens else None


def _with_embedding(call: _Call) -> _Call | None:
    """Batch norm's kernels are tuned only for an addend that all samples share."""
    total = example(call.x)
    for x, addend in (terms, terms[::-1]) if (terms := terms_of(call.x)) else ():
        if call.kind in ("layer", "rms") or not (is_plain_float(x) and is_plain_float(addend)):
            return None
        samples = (1,) if call.kind == "batch" else (1, total.shape[0])
        shapes = [(n, total.shape[1], *[1] * (total.dim() - 2)) for n in samples]
        fits = any(_same_shape(example(addend).shape, shape) for shape in shapes)
        if fits and example(x).dtype == total.dtype and _same_shape(example(x).shape, total.shape):
            return replace(call, x=x, addend=addend, nodes=[call.x, *call.nodes])
    return None


def _bias_of(convolution: fx.Node) -> Any:
    return arguments(convolution, "input weight bias").get("bias")


def _with_bias(call: _Call) -> _Call | None:
    x = call.x
    if call.kind in ("layer", "rms") or not is_call(x, *_CONVOLUTIONS) or not sole_user(x):
        return None
    batched = example(x).dim() == example(arguments(x, "input weight")["weight"]).dim()
    takes = batched and is_plain_float(_bias_of(x)) and can_wait([x, *call.nodes], call.nodes[-1])
    return replace(call, convolution=x) if takes else None


def _with_casts_after(call: _Call) -> _Call | None:
    user = sole_user(call.nodes[-1])
    casts = is_cast(user) and user is not None and user.args[0] is call.nodes[-1]
    return replace(call, nodes=[*call.nodes, user]) if casts and user else None


def _with_modulation(call: _Call) -> _Call | None:
    y, user = call.nodes[-1], sole_user(call.nodes[-1])
    multiplies = (
        user and is_call(user, *PRODUCTS) and len(user.all_input_nodes) == 2 and not user.kwargs
    )
    if call.kind not in ("group", "instance") or not user or not (multiplies or terms_of(user)):
        return None
    (other,) = (one for one in user.all_input_nodes if one is not y)
    shape = example(y).shape
    shapes = [(*n, shape[1], *[1] * (len(shape) - 2)) for n in ((), (1,), shape[:1])]
    if not is_plain_float(other) or not any(
        _same_shape(example(other).shape, one) for one in shapes
    ):
        return None
    step = operator.mul if multiplies else operator.add, other
    longer = replace(call, nodes=[*call.nodes, user], modulation=(*call.modulation, step))
    return _with_modulation(longer) or longer


def _with_ending(call: _Call) -> _Call | None:
    y = call.nodes[-1]
    nodes, activation, _, residual = ending_of(y)
    for gate in y.users:
        product: Any = sole_user(gate)
        if (
            is_call(gate, torch.sigmoid, "sigmoid")
            and is_call(product, *PRODUCTS)
            and set(product.args) == {y, gate}
            and not product.kwargs
        ):
            nodes, activation = [y, gate, product], Activation("silu")
    if residual is not None and not (
        is_plain_float(residual) and _same_shape(example(residual).shape, example(y).shape)
    ):
        return None
    return replace(call, nodes=call.nodes + nodes[1:], activation=activation, residual=residual)


def _joined(norm: Norm) -> _Call:
    call = _Call(**vars(norm))
    for join in (
        _with_casts_after,
        _with_modulation,
        _with_ending,
        _with_casts_after,
        _with_cast_before,
        _with_embedding,
        _with_bias,
    ):
        longer = join(call)
        call = longer if longer and _is_sound(longer) and _can_track(norm, longer) else call
    return call


def _can_track(norm: Norm, call: _Call) -> bool:
    """The running pair is updated at the call's last node, so nothing may use it before that."""
    return not is_touched((norm.running or ())[:2], norm.nodes[-1], call.nodes[-1])


def _output_dtype(y: fx.Node) -> Any:
    """If all users round y to one type, the kernels can do that for them."""
    rounds = all(
        is_call(user, *_ROUNDING) and y not in user.all_input_nodes[1:] and user.args[:1] == (y,)
        for user in y.users
    )
    dtypes = {example(user).dtype for user in y.users} if rounds else set()
    return dtypes.pop() if len(dtypes) == 1 else example(y).dtype


def _ends_channels_last(node: fx.Node) -> bool:
    """Whether the value goes only to results that are channels-last whatever its own layout is.

    Some of PyTorch's norms give a contiguous y, which the next convolution would have to convert.
    """
    rank = example(node).dim()

    def accepts(user: fx.Node) -> bool:
        elementwise = is_call(user, *ACTIVATIONS, *PRODUCTS) or terms_of(user) or is_cast(user)
        if not (elementwise or is_call(user, *_CONVOLUTIONS)) or example(user).dim() != rank:
            return False
        strides = list(map(_size, example(user).stride()))
        return strides[1] == 1 != strides[-1] or bool(elementwise and _ends_channels_last(user))

    return rank in (4, 5) and all(map(accepts, node.users))


def _drop_detours(graph: fx.Graph) -> None:
    """A channels-last convolution would convert a contiguous copy of its input back again."""
    for node in graph.find_nodes(op="call_method", target="contiguous"):
        user = sole_user(node)
        if not (user and is_call(user, *_CONVOLUTIONS) and is_plain_float(node)):
            continue
        if user.args[:1] == (node,) and _ends_channels_last(node) and can_wait([node, user], user):
            user.replace_input_with(node, node.args[0])
            graph.erase_node(node)


def _is_gated(call: _Call) -> bool:
    """Whether only a product needs y for its gradient, as in a squeeze-and-excitation block."""
    y = call.nodes[-1]
    suits = call.kind not in ("layer", "rms") and call.residual is None and example(y).requires_grad
    products = [user for user in y.users if is_call(user, *PRODUCTS)]
    gates = any(
        example(one).requires_grad
        for user in products
        for one in user.all_input_nodes
        if one is not y and is_plain_float(one)
    )
    return suits and gates and not any(is_call(user, *_ROUNDING) for user in y.users)


def _emit(graph: fx.Graph, call: _Call) -> fx.Node:
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def proxy(value: Any) -> Any:
        return fx.Proxy(value, tracer) if isinstance(value, fx.Node) else value

    x, y = example(call.x), call.nodes[-1]
    addend, bias, factors = proxy(call.addend), proxy(call.bias), list(map(proxy, call.factors))
    if call.convolution:
        own = proxy(_bias_of(call.convolution)).to(x.dtype).view(1, -1, *[1] * (x.dim() - 2))
        addend = own if addend is None else addend + own
        if "bias" in call.convolution.kwargs:
            call.convolution.update_kwarg("bias", None)
        else:
            call.convolution.update_arg(2, None)
    if len(factors) > 1 or not all(torch.is_tensor(example(one)) for one in call.factors):
        # A product in 16 bits would be rounded where the graph's own is not.
        wide = torch.promote_types(x.dtype, torch.float32)
        factors.insert(0, proxy(call.x).new_ones(1, dtype=wide))
    weight = functools.reduce(operator.mul, factors) if factors else None
    if call.kind == "batch":
        weight, bias = (
            None if one is None else one.reshape(-1).expand(proxy(call.x).size(1))
            for one in (weight, bias)
        )
    for step, given in call.modulation:
        values = proxy(given).reshape(-1, proxy(call.x).size(1))
        values = values.to(torch.promote_types(x.dtype, torch.float32))
        if step is operator.mul:
            weight = values if weight is None else weight * values
        if bias is not None or step is operator.add:
            bias = values if bias is None else step(bias, values)
    flows = not call.last_axes and _ends_channels_last(y)
    settings = Settings(
        "local",
        call.kind,
        rms_epsilon(example(call.epsilon), x.dtype),
        _output_dtype(y),
        int(example(call.groups)),
        call.last_axes,
        activation=call.activation.name,
        alpha=call.activation.alpha,
        channels_last=flows,
        contiguous=example(y).is_contiguous() and not flows,
    )
    outputs = torch.ops.normd.forward.default(
        proxy(call.x), weight, bias, proxy(call.residual), addend, None, None, None, *settings
    )
    if call.running:
        _track(outputs[2], outputs[3], proxy(call.x), settings.epsilon, *map(proxy, call.running))
    result = outputs[0]
    if _is_gated(call):
        inputs = (result, proxy(call.x), weight, bias, addend, outputs[2], outputs[3])
        result = tracer.create_proxy("call_function", recomputable, (*inputs, *settings), {})
    # A later view must find the strides that it was traced with.
    if not flows and not example(y).is_contiguous(memory_format=memory_format(settings, x)):
        order = sorted(range(x.dim()), key=lambda axis: -_size(example(y).stride(axis)))
        result = (
            result.permute(order)
            .contiguous()
            .permute([order.index(axis) for axis in range(x.dim())])
        )
    node: fx.Node = result.node
    return node


def _track(mean: Any, inv_variance: Any, x: Any, epsilon: float, *running: Any) -> None:
    """An operator that wrote to the running pair could not be run again by a checkpoint."""
    count, momentum = x.numel() // x.size(1), running[2]
    variance = (inv_variance.pow(-2) - epsilon).clamp(min=0) * (count / (count - 1))
    for old, new in zip(running, (mean, variance), strict=False):
        old.copy_(old * (1 - momentum) + new * momentum)


def rewrite(graph: fx.Graph) -> Iterator[str]:
    """Gives a line for each norm, which says what became of it."""
    drop_idle_dropouts(graph)
    replaced: set[fx.Node] = set()
    for node in list(graph.nodes):
        norm = None if node in replaced else norm_at(node)
        if norm is None or example(norm.x) is None:
            continue
        name = f"{norm.kind} norm {node.name} of {list(example(norm.x).shape)}"
        if reason := _why_left(norm):
            yield f"left {name}, because {reason}"
            continue
        call = _joined(norm)
        last = call.nodes[-1]
        with graph.inserting_before(last):
            result = _emit(graph, call)
        result.meta["example_value"] = example(last)
        last.replace_all_uses_with(result)
        replaced.update(call.nodes)
        for old in sorted(call.nodes, reverse=True):
            graph.erase_node(old)
        parts = {"bias": call.convolution, "addend": call.addend}
        parts |= {"modulation": call.modulation, "residual": call.residual}
        parts[call.activation.name] = call.activation.name != "none"
        joined = ", ".join(part for part, one in parts.items() if one)
        yield f"took {name}, with {joined or 'nothing joined'}"
    _drop_detours(graph)
