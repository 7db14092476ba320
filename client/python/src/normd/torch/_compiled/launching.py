"""The last pass before Inductor makes code. It trades normd's operators for a plainer one.

By then autograd has done its work, and the graph's outputs have their strides on record. So the
new operator has no autograd, makes only the outputs that are used, and takes whatever layout
Inductor gives x.
"""

import json
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass

from ..._version import __version__
from .._operator import native
from .._operator.registered import backward_shapes, forward_shapes
from .._operator.settings import (
    FORWARD_INPUTS,
    GRADIENTS,
    Settings,
    gradient_dtype,
)

_PASS = "post_grad_custom_post_pass"
_OUTPUTS = {"Forward": ("y", "sum", "saved_mean", "saved_inv_variance"), "Backward": GRADIENTS}
# Each operator's arguments begin with its tensors.
_TENSOR_COUNTS = {"Forward": 8, "Backward": 10}

_LIBRARY = torch.library.Library("normd", "FRAGMENT")
_LIBRARY.define("launch(Tensor?[] inputs, str call) -> Tensor[]", tags=[torch.Tag.flexible_layout])


def _read(call: str) -> tuple[str, list[int], Settings]:
    """A call is text, so that Inductor's caches can hold it."""
    method, wanted, fields = json.loads(call)
    settings = Settings(*fields)
    return method, wanted, settings._replace(dtype=getattr(torch, fields[3]))


def _plan(key: tuple[str, bool], *tensors: Any) -> tuple[Any, ...]:
    (method, wanted, settings), x = _read(key[0]), tensors[0]
    dtype = settings.dtype if method == "Forward" else gradient_dtype(x, tensors[3])
    outputs = [_OUTPUTS[method][index] for index in wanted]
    strides = torch.empty_like(x, device="meta").stride()
    names = FORWARD_INPUTS[:-1] if method == "Forward" else settings.backward_inputs
    return native.plan(
        method, settings, dtype, names, tensors, outputs, strides, device_is_current=True
    )


def _launch(inputs: Sequence[Any], call: str) -> Any:
    results = native.call(_plan, (call, native.is_distributed()), None, *inputs)
    return _dispatch(inputs, call) if results is None else results[1:-1]


def _refuse(*_arguments: object) -> None:
    raise ValueError("normd's operator takes only plain tensors whose elements are aligned")


def _launch_shapes(inputs: Sequence[Any], call: str) -> list[torch.Tensor]:
    method, wanted, settings = _read(call)
    if method == "Backward":
        return [backward_shapes(*inputs, [True] * 5, *settings)[index] for index in wanted]
    y, total, *statistics = forward_shapes(*inputs, *settings)
    like_x = [torch.empty_like(inputs[0], dtype=one.dtype) for one in (y, total)]
    return [(*like_x, *statistics)[index] for index in wanted]


_LIBRARY.impl("launch", _refuse, "CompositeExplicitAutograd")
torch.library.register_fake("normd::launch", _launch_shapes, lib=_LIBRARY)
# PyTorch's dispatcher would double the host's time for a call, so real tensors go around it.
_dispatch, torch.ops.normd.launch.default._op = torch.ops.normd.launch.default._op, _launch


def _has_fixed_strides(node: fx.Node) -> bool:
    """as_strided reads memory by the strides that it was traced with, also through a view."""
    return any(
        "as_strided" in str(user.target)
        or (
            (user.target is operator.getitem or getattr(user.target, "is_view", False))
            and _has_fixed_strides(user)
        )
        for user in node.users
    )


def _trade(node: fx.Node, method: str) -> None:
    count = _TENSOR_COUNTS[method]
    settings = Settings(*node.args[count + (method == "Backward") :])  # type: ignore[arg-type]
    tracks = method == "Forward" and node.args[6] is not None and not settings.frozen
    is_direct = settings.client == "local" and not settings.group
    if tracks or not is_direct or any(isinstance(one, fx.Node) for one in settings):
        return
    if _has_fixed_strides(node) or any(user.target is not operator.getitem for user in node.users):
        return
    wanted: list[Any] = sorted({user.args[1] for user in node.users})
    fields = settings._replace(dtype=str(settings.dtype).removeprefix("torch."))  # type: ignore[arg-type]
    node.target = torch.ops.normd.launch.default
    node.args = (list(node.args[:count]), json.dumps([method, wanted, fields]))
    node.meta["val"] = [node.meta["val"][index] for index in wanted]
    node.meta.pop("eager_input_vals", None)
    for user in list(node.users):
        user.update_arg(1, wanted.index(user.args[1]))


class _DirectLaunches(CustomGraphPass):
    def __init__(self, earlier: Any) -> None:
        """`earlier` is the user's own pass, or None."""
        self._earlier = earlier

    def __call__(self, graph: fx.Graph) -> None:
        if self._earlier:
            self._earlier(graph)
        for method, target in (
            ("Forward", torch.ops.normd.forward),
            ("Backward", torch.ops.normd.backward),
        ):
            for node in [one for one in graph.nodes if one.target is target.default]:
                _trade(node, method)

    def uuid(self) -> Any:
        """None keeps the result out of Inductor's caches."""
        earlier = getattr(self._earlier, "uuid", lambda: None)() if self._earlier else ""
        return None if earlier is None else ("normd", __version__, earlier)


def with_direct_launches(settings: dict[str, Any]) -> dict[str, Any]:
    return settings | {
        _PASS: _DirectLaunches(settings.get(_PASS, getattr(torch._inductor.config, _PASS)))
    }
