"""Reads the nodes of a graph from Dynamo."""

import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

from .._fusion import is_call
from .._operator.settings import DTYPE_NAMES

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16")
_VIEWS = (operator.getitem, getattr, "view", "reshape", "unsqueeze", "permute", "chunk", "size")
# These write to an argument that they do not return.
_TRACKING = (F.batch_norm, F.instance_norm, torch.batch_norm, torch.instance_norm)


def example(value: Any) -> Any:
    """What Dynamo saw for a node: a tensor with no data, or a number that may be symbolic."""
    return value.meta.get("example_value") if isinstance(value, Node) else value


def is_plain_float(value: Any) -> bool:
    tensor = example(value)
    plain = type(tensor) is torch._subclasses.FakeTensor and tensor.layout == torch.strided
    return plain and tensor.dtype in DTYPE_NAMES


def arguments(node: Node, names: str, **defaults: Any) -> dict[str, Any]:
    return defaults | dict(zip(names.split(), node.args, strict=False)) | dict(node.kwargs)


def is_cast(node: Any) -> bool:
    """Whether the node changes nothing but a float tensor's type."""
    if not (is_call(node, *_CASTS) and is_plain_float(node) and is_plain_float(node.args[0])):
        return False
    before, after = example(node.args[0]), example(node)
    return before.device == after.device and not node.kwargs.keys() - {"dtype"}


def _storages(values: Iterable[Any]) -> set[StorageWeakRef]:
    leaves = tree_leaves([example(value) for value in values])
    dense = (one for one in leaves if torch.is_tensor(one) and torch._C._has_storage(one))
    return {StorageWeakRef(one.untyped_storage()) for one in dense}


def is_touched(values: Iterable[Any], after: Node, last: Node) -> bool:
    """Whether a later node, up to the last, is given these tensors or views of them."""
    storages, node = _storages(values), after
    while node is not last:
        node = node.next
        if storages & _storages(node.all_input_nodes):
            return True
    return False


def can_wait(nodes: Collection[Node], last: Node) -> bool:
    """Whether all these nodes would give the same if they ran when the last of them does."""
    read: set[StorageWeakRef] = set()
    node = min(nodes)
    while node is not last:
        if node in nodes:
            read |= _storages(node.all_input_nodes)
        elif _may_disturb(node, read):
            return False
        node = node.next
    return True


def _may_disturb(node: Node, read: set[StorageWeakRef]) -> bool:
    if node.op in ("placeholder", "get_attr") or is_call(node, *_VIEWS):
        return False
    if isinstance(example(node), (torch.SymInt, torch.SymFloat, int, float)):
        return False
    # Whatever gives no tensor is there for its effect, such as a change of grad mode.
    if not torch.is_tensor(example(node)):
        return True
    touched = _storages(node.all_input_nodes)
    opaque = isinstance(node.target, torch._ops.OperatorBase | torch._ops.OpOverloadPacket)
    writes = opaque or is_call(node, *_TRACKING) or bool(touched & _storages([node]))
    return writes and bool(touched & read)
