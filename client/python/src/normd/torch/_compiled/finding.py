"""Finds the norms in a graph: those that a function computes, and those written out by hand."""

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from .._fusion import is_call, sole_user, terms_of
from .._operator.settings import LEAST_EPSILON
from .nodes import arguments, example, is_cast, is_plain_float

_FUNCTIONS: dict[Any, tuple[str, str]] = {
    F.batch_norm: ("batch", "input running_mean running_var weight bias training momentum eps"),
    F.instance_norm: (
        "instance",
        "input running_mean running_var weight bias use_input_stats momentum eps",
    ),
    torch.batch_norm: ("batch", "input weight bias running_mean running_var training momentum eps"),
    torch.instance_norm: (
        "instance",
        "input weight bias running_mean running_var use_input_stats momentum eps",
    ),
    **dict.fromkeys(
        (F.group_norm, torch.group_norm), ("group", "input num_groups weight bias eps")
    ),
    **dict.fromkeys(
        (F.layer_norm, torch.layer_norm), ("layer", "input normalized_shape weight bias eps")
    ),
    **dict.fromkeys((F.rms_norm, torch.rms_norm), ("rms", "input normalized_shape weight eps")),
}
PRODUCTS = (operator.mul, torch.mul, "mul")
_POWERS: dict[Any, float] = {
    **dict.fromkeys((torch.square, "square"), 2),
    **dict.fromkeys((torch.sqrt, "sqrt"), 0.5),
    **dict.fromkeys((torch.rsqrt, "rsqrt"), -0.5),
}


@dataclass
class Norm:
    """Its values are nodes, or else constants."""

    #: The nodes that it stands for. The last gives its output.
    nodes: list[Node]
    kind: str
    x: Node
    epsilon: Any
    #: For layer and RMS norm, as in Settings.
    last_axes: int = 0
    groups: Any = 0
    #: Their product is the weight.
    factors: list[Any] = field(default_factory=list)
    bias: Any = None
    frozen: bool = False
    #: The running mean, the running variance and the momentum.
    running: tuple[Any, Any, Any] | None = None


def _called(node: Node) -> Norm:
    kind, names = _FUNCTIONS[node.target]
    given = arguments(node, names, eps=None if kind == "rms" else 1e-5, momentum=0.1)
    norm = Norm([node], kind, given["input"], given["eps"], bias=given.get("bias"))
    norm.factors = [one for one in [given.get("weight")] if one is not None]
    norm.groups, shape = given.get("num_groups", 0), example(given.get("normalized_shape", ()))
    norm.last_axes = 1 if isinstance(shape, int) else len(shape)
    if kind in ("batch", "instance"):
        norm.frozen = not given.get("training", given.get("use_input_stats", kind == "instance"))
    if given.get("running_mean") is not None:
        norm.running = given["running_mean"], given["running_var"], given["momentum"]
    return norm


def _axes(x: Node, dim: Any) -> list[int] | None:
    dims = dim if isinstance(dim, list | tuple) else [dim]
    constant = is_plain_float(x) and example(x).dim() > 0 and all(type(one) is int for one in dims)
    return sorted(one % example(x).dim() for one in dims) if constant else None


def _var_mean_of(node: Any, index: int) -> Any:
    """The call of var_mean, if the node takes this one of its two results."""
    takes = is_call(node, operator.getitem) and is_call(node.args[0], torch.var_mean)
    return node.args[0] if takes and node.args[1] == index else None


def _mean_of(node: Any) -> tuple[Node, list[int] | None] | None:
    if both := _var_mean_of(node, 1):
        given = arguments(both, "input dim unbiased keepdim", dim=None)
    elif is_call(node, torch.mean, "mean"):
        given = arguments(node, "input dim keepdim", dim=None)
    else:
        return None
    kept = given.get("keepdim") or given.get("keepdims")
    return (
        (given["input"], _axes(given["input"], given["dim"]))
        if kept and "dtype" not in given
        else None
    )


def _base_of(node: Any, exponent: float) -> Any:
    """Gives x, if the node is x to this power."""
    if not isinstance(node, Node) or not node.args or node.kwargs:
        return None
    raises = (
        (is_call(node, *_POWERS) and _POWERS[node.target] == exponent)
        or (is_call(node, operator.pow, torch.pow, "pow") and node.args[1:] == (exponent,))
        or (is_call(node, *PRODUCTS) and exponent == 2 and node.args[1:] == node.args[:1])
    )
    return node.args[0] if raises else None


def _uncentered(node: Any, axes: list[int] | None) -> tuple[Node, list[Node]] | None:
    """Gives x and the nodes that follow it, if the node is x less its mean."""
    if is_call(node, operator.sub, torch.sub, "sub") and len(node.args) == 2 and not node.kwargs:
        x, mean = node.args
        if _mean_of(mean) == (x, axes):
            return x, [mean, node]
    return None


def _spread(node: Any) -> tuple[str, Node, list[int] | None, list[Node]] | None:
    """Reads a biased variance or a mean square: the kind, x, the axes, and the nodes."""
    if call := node if is_call(node, torch.var, "var") else _var_mean_of(node, 0):
        given = arguments(call, "input dim unbiased keepdim", dim=None)
        if given.get("keepdim") and (
            given.get("unbiased") is False or given.get("correction") == 0
        ):
            return "layer", given["input"], _axes(given["input"], given["dim"]), [call, node]
    if (mean := _mean_of(node)) and isinstance(base := _base_of(mean[0], 2), Node):
        x, nodes = _uncentered(base, mean[1]) or (base, [])
        return "layer" if nodes else "rms", x, mean[1], [*nodes, mean[0], node]
    return None


def _over(axes: list[int] | None, norm: Norm) -> Norm | None:
    rank = example(norm.x).dim() if axes else 0
    if axes and axes == list(range(rank - len(axes), rank)):
        norm.last_axes = len(axes)
    elif axes == [0, *range(2, rank)] and norm.kind == "layer":
        norm.kind = "batch"
    elif axes != [1]:
        return None
    return norm


def _is_float(value: Any) -> bool:
    return isinstance(example(value), float | torch.SymFloat)


def _by_length(node: Node) -> Norm | None:
    """Reads F.normalize over an image's channels.

    A flattened vector is often a gradient, which may be so small that our epsilon would show.
    """
    given = arguments(node, "input p dim eps out", p=2, dim=1, eps=1e-12, out=None)
    x, is_usual = given["input"], (given["p"], given["eps"], given["out"]) == (2, 1e-12, None)
    if not is_usual or _axes(x, given["dim"]) != [1] or example(x).dim() < 3:
        return None
    channels = max(int(example(x).shape[1]), 1)
    return Norm([node], "rms", x, LEAST_EPSILON, factors=[channels**-0.5])


def _written_out(node: Node) -> Norm | None:
    """Reads x / sqrt(spread + epsilon), or the same as a product."""
    divides = is_call(node, operator.truediv, torch.div, "div")
    if not (divides or is_call(node, *PRODUCTS)) or len(node.args) != 2 or node.kwargs:
        return None
    terms: Any = node.args
    for top, root in (terms, terms[::-1])[: 2 - divides]:
        total = _base_of(root, 0.5 if divides else -0.5)
        if (
            not is_call(total, operator.add, torch.add, "add")
            or len(total.args) != 2
            or total.kwargs
        ):
            continue
        spread, epsilon = sorted(total.args, key=_is_float)
        if (found := _spread(spread)) and _is_float(epsilon):
            kind, x, axes, nodes = found
            source, more = (_uncentered(top, axes) or (None, [])) if kind == "layer" else (top, [])
            # T5 widens x for its mean square alone.
            if kind == "rms" and is_cast(x) and x.args[0] is source:
                x, nodes = top, [x, *nodes]
            if source is not None and source is x:
                return _over(
                    axes,
                    Norm([*dict.fromkeys([*nodes, *more, total, root, node])], kind, x, epsilon),
                )
    return None


def _is_parameter(value: Any, norm: Norm) -> bool:
    """Whether the value is a number, or has one for each channel or each normalized element."""
    if isinstance(example(value), int | float | torch.SymFloat):
        return True
    x, tensor = example(norm.x), example(value)
    if not is_plain_float(value) or tensor.dim() > x.dim() or tensor.device != x.device:
        return False
    shape = [1] * (x.dim() - tensor.dim()) + list(tensor.shape)
    own = [[1], list(range(x.dim() - norm.last_axes, x.dim()))]
    return any(
        all(n == (x.shape[axis] if axis in axes else 1) for axis, n in enumerate(shape))
        for axes in own
        if axes
    )


def _add_parameters(norm: Norm) -> None:
    while (user := sole_user(norm.nodes[-1])) and norm.bias is None:
        others = [one for one in user.args if one is not norm.nodes[-1]]
        takes = len(others) == 1 and not user.kwargs and _is_parameter(others[0], norm)
        if takes and is_call(user, *PRODUCTS):
            norm.factors.append(others[0])
        elif takes and terms_of(user) and is_plain_float(others[0]):
            norm.bias = others[0]
        elif not (is_cast(user) and user.args[0] is norm.nodes[-1]):
            return
        norm.nodes.append(user)


def norm_at(node: Node) -> Norm | None:
    if is_call(node, *_FUNCTIONS):
        return _called(node)
    if norm := _by_length(node) if is_call(node, F.normalize) else _written_out(node):
        _add_parameters(norm)
    return norm
