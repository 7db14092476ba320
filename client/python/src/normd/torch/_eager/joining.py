"""Rewrites a block's graph, so that each norm is one call with what surrounds it."""

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx, nn

from .._fusion import Ending, drop_idle_dropouts, ending_of, is_call, sole_user, terms_of
from .entry import entry_of
from .norms import Fusion, NormEntry
from .origins import is_known
from .recipes import find_recipe
from .tracing import Trace, is_plain

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def adds_bias_apart(x: Tensor) -> bool:
    """cuDNN leaves a convolution's bias to a pass of its own. The CPU's adds it for nothing."""
    return x.is_cuda


def _convolve(module: Any, x: Any) -> tuple[Any, Any]:
    """Gives the output, and the bias if that has yet to be added."""
    weight, bias = module.weight, module.bias
    plain = type(x) is Tensor and type(weight) is type(bias) is nn.Parameter
    if not (plain and x.dim() == weight.dim() and adds_bias_apart(x)):
        return module(x), None
    y = module._conv_forward(x, weight, None)
    return y, bias.to(y.dtype).view((1, -1) + (1,) * (y.dim() - 2))


def _run(module: Any, fusion: Fusion, x: Any, bias: Any, addend: Any, residual: Any) -> Any:
    """Gives y, and the norm's input if `fusion.sums`. What the kernels cannot join runs apart."""
    normalize = module._compiled_call_impl.__self__.normalize
    if bias is not None:
        addend = bias if addend is None else addend + bias
    if addend is not None:
        if outputs := normalize(module, x, addend, residual, fusion):
            return outputs
        x = x + addend
    outputs = normalize(module, x, None, residual, fusion)
    return outputs[0] if outputs else fusion.finish(module(x), residual), x


def _module_of(trace: Trace, node: Any) -> Any:
    """The norm or convolution that the node calls, on one argument and with no hook or patch."""
    if not is_call(node, "__call__") or node.args != tuple(node.all_input_nodes):
        return None
    if len(node.args) != 2 or node.kwargs:
        return None
    module = trace.parts[node.args[0]]
    entry = entry_of(module)
    is_norm = isinstance(entry, NormEntry) and entry.options.accelerated and not module._modules
    if not (is_norm or type(module) in _CONVOLUTIONS):
        return None
    trace.reads_of(module)
    return module if is_plain(module) and is_known(type(module).forward) else None


def _are_adjacent(nodes: Sequence[fx.Node]) -> bool:
    node = nodes[0]
    while node is not nodes[-1] and (node in nodes or node.op == "placeholder"):
        node = node.next
    return node is nodes[-1]


def _join(trace: Trace, norm: fx.Node, kind: str) -> bool:
    def is_private(node: fx.Node) -> bool:
        """Nothing else can read or overwrite a convolution's output that has one user."""
        return type(_module_of(trace, node)) in _CONVOLUTIONS and sole_user(node) is not None

    def pair_from(node: fx.Node) -> list[fx.Node]:
        with graph.inserting_after(node):
            return [graph.call_function(operator.getitem, (node, index)) for index in (0, 1)]

    graph, (part, x), ending = trace.graph, norm.all_input_nodes, ending_of(norm)
    # The norm runs when its last node is due, so nothing in between may change its input.
    if not (_are_adjacent(ending.nodes) or is_private(x)):
        ending = Ending([norm])
    total = addend = bias = None
    if (terms := terms_of(x)) and _are_adjacent([x, *ending.nodes]) and ending.residual is not x:
        total, (x, addend) = x, terms
    users = [one for one in total.users if one is not norm] if total else []
    private = all(map(terms_of, users)) if total else is_private(x)
    takes_bias = kind not in ("layer", "rms") and is_private(x) and not users
    if takes_bias and _module_of(trace, x).bias is not None:
        x.op, x.target = "call_function", _convolve
        x, bias = pair_from(x)
    elif not total and len(ending.nodes) == 1:
        return False
    with graph.inserting_before(ending.nodes[-1]):
        fusion = trace.part(Fusion(ending.activation, ending.add, bool(users), private))
        y, new_total = pair_from(
            graph.call_function(_run, (part, fusion, x, bias, addend, ending.residual))
        )
    for old in reversed([total, *ending.nodes] if total else ending.nodes):
        old.replace_all_uses_with(new_total if old is total else y)
        graph.erase_node(old)
    return True


def join_norms(trace: Trace) -> bool:
    """Says whether anything was joined."""
    drop_idle_dropouts(trace.graph)
    joined = False
    for node in list(trace.graph.nodes):
        module = _module_of(trace, node)
        if module and entry_of(module) and not isinstance(recipe := find_recipe(module), str):
            joined |= _join(trace, node, recipe.kind)
    return joined
