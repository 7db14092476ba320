"""What can be joined to a norm, as nodes of a graph, for eager blocks and the back end alike."""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node


class Activation(NamedTuple):
    name: str = "none"
    #: Leaky ReLU's slope below 0.
    alpha: float = 0.01


# Each takes the arguments of its functions, after the input.
def _relu(inplace: bool = False) -> Activation:
    return Activation("relu")


def _leaky_relu(negative_slope: float = 0.01, inplace: bool = False) -> Activation:
    return Activation("leaky_relu", float(negative_slope))


def _silu(inplace: bool = False) -> Activation:
    return Activation("silu")


def _relu6(inplace: bool = False) -> Activation:
    return Activation("relu6")


def _hardtanh(min_val: float = -1, max_val: float = 1, inplace: bool = False) -> Activation | None:
    """nn.ReLU6 calls this."""
    return Activation("relu6") if (min_val, max_val) == (0, 6) else None


def _hardswish(inplace: bool = False) -> Activation:
    return Activation("hardswish")


def _gelu(approximate: str = "none") -> Activation:
    return Activation({"none": "gelu", "tanh": "gelu_tanh"}[approximate])


#: The keys are the targets of nodes: functions, and the names of methods.
ACTIVATIONS: dict[Any, Callable[..., Activation | None]] = {
    **dict.fromkeys((F.relu, torch.relu, torch.relu_, "relu", "relu_"), _relu),
    **dict.fromkeys((F.leaky_relu, F.leaky_relu_), _leaky_relu),
    F.silu: _silu,
    F.gelu: _gelu,
    F.relu6: _relu6,
    F.hardtanh: _hardtanh,
    F.hardswish: _hardswish,
}
_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)
_ADDITIONS = (operator.add, torch.add, "add")
_ADDITIONS_IN_PLACE = (operator.iadd, "add_")


def is_call(node: object, *targets: object) -> bool:
    return isinstance(node, Node) and node.op.startswith("call_") and node.target in targets


def sole_user(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def activation_of(node: Node | None, given: Node) -> Activation | None:
    """What `node` does to `given`, if that is an activation with constant settings."""
    if node is None or not is_call(node, *ACTIVATIONS):
        return None
    if node.args[:1] != (given,) or node.all_input_nodes != [given]:
        return None
    return ACTIVATIONS[node.target](*node.args[1:], **node.kwargs)


def terms_of(node: Any, in_place_too: bool = False) -> tuple[Node, Node] | None:
    """The two terms, if the node does nothing but add two others."""
    if not is_call(node, *_ADDITIONS, *_ADDITIONS_IN_PLACE * in_place_too):
        return None
    if node.kwargs or len(node.args) != 2 or len(node.all_input_nodes) != 2:
        return None
    first, second = node.all_input_nodes
    return first, second


def _add_to_residual(y: Any, residual: Any) -> Any:
    return residual + y


def drop_idle_dropouts(graph: Graph) -> None:
    def is_idle(_input: Any, p: Any = 0.5, training: Any = True, inplace: bool = False) -> bool:
        return p == 0 or training is False

    for node in list(graph.nodes):
        if is_call(node, *_DROPOUTS) and node.args and is_idle(*node.args, **node.kwargs):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


class Ending(NamedTuple):
    """What follows a norm, and can run in its kernel."""

    #: The norm and each node that is joined to it, in order. Only the last has other users.
    nodes: list[Node]
    activation: Activation = Activation()
    #: It adds the residual to the norm's output as the graph does.
    add: Callable[[Any, Any], Any] | None = None
    residual: Node | None = None


def ending_of(norm: Node) -> Ending:
    """A residual is joined only before an activation, since backward must then keep it."""
    user = sole_user(norm)
    if user is not None and (activation := activation_of(user, norm)):
        return Ending([norm, user], activation)
    terms = terms_of(user, in_place_too=True)
    last = user and sole_user(user)
    if user and terms and last and (activation := activation_of(last, user)):
        in_place = is_call(user, *_ADDITIONS_IN_PLACE)
        if terms[0] is norm:
            return Ending(
                [norm, user, last],
                activation,
                operator.iadd if in_place else operator.add,
                terms[1],
            )
        if not in_place:
            return Ending([norm, user, last], activation, _add_to_residual, terms[0])
    return Ending([norm])
