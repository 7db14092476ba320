"""Takes over a module's calls, and steps aside for whatever traces or patches the module.

A module's `__call__` prefers `_compiled_call_impl`, where `Module.compile` puts its result.
An entry sits there on the instance, so the module keeps its class and its forward.
"""

import weakref
from collections.abc import Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo.eval_frame import skip_code
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from ..._client import Client
from ..._local import Local
from .._operator.autograd import is_transformed

ATTRIBUTES = ("_compiled_call_impl", "__reduce_ex__", "_replicate_for_data_parallel")

_CALL, _CALL_IMPL = nn.Module.__call__, nn.Module._call_impl
_GLOBAL = nn.modules.module


class Options(NamedTuple):
    """Saved models hold these, in this order."""

    client: Client | Local | None
    #: False is for `convert`, whose norms ignore autocast and take the long way to their client.
    accelerated: bool = True
    keep_dtype: bool = False
    channels_last: bool = False


def is_observed(fields: dict[str, Any]) -> bool:
    """Whether a call of the module with these attributes does more than its class's forward."""
    return bool(
        fields["_forward_hooks"]
        or fields["_forward_pre_hooks"]
        or fields["_backward_hooks"]
        or fields["_backward_pre_hooks"]
        or "forward" in fields
        or "_call_impl" in fields
    )


def all_are_observed() -> bool:
    return bool(
        _GLOBAL._global_forward_hooks
        or _GLOBAL._global_forward_pre_hooks
        or _GLOBAL._global_backward_hooks
        or _GLOBAL._global_backward_pre_hooks
        or nn.Module.__call__ is not _CALL
        or nn.Module._call_impl is not _CALL_IMPL
    )


def has_saving_hooks() -> bool:
    """A checkpoint has them, in its first run and in its recomputation."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_modes() -> bool:
    return bool(torch._C._is_torch_function_mode_enabled() or torch._C._len_torch_dispatch_stack())


def _modes_need_pytorch() -> bool:
    """A mode is shown PyTorch's own operators, except in a checkpoint.

    There it may be on for just one of the two runs, which must still save the same tensors.
    """
    modes = torch.overrides._get_current_function_mode_stack()
    if not torch._C._len_torch_dispatch_stack() and all(
        type(mode) is torch.utils._device.DeviceContext for mode in modes
    ):
        return False
    return not has_saving_hooks() or get_proxy_mode() is not None


def places_of_forward(module: Any) -> Iterator[tuple[dict[str, Any], str]]:
    """Where a call of the module finds its class's forward.

    The hooks of Hugging Face's accelerate and diffusers, which offload weights, replace the
    module's forward and keep the one that they found.
    """
    fields, own = vars(module), MethodType(type(module).forward, module)
    if "forward" not in fields:
        yield fields, "forward"
    references = getattr(fields.get("_diffusers_hook"), "_fn_refs", ())
    holder: Any
    for holder in (fields, *map(vars, references)):
        for name in ("forward", "_old_forward", "original_forward"):
            if type(holder.get(name)) is MethodType and holder[name] == own:
                yield holder, name


class Entry:
    role: str

    def __init__(self, module: nn.Module, options: Options) -> None:
        # A cycle would keep a deleted model's memory until the next garbage collection.
        self._module: Any = weakref.ref(module)
        self.options = options

    def forward(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As the forward of the module's class."""
        raise NotImplementedError

    def attach(self) -> None:
        methods = (self._call, self._reduce_module, self._replicate_module)
        vars(self._module()).update(zip(ATTRIBUTES, methods, strict=True))

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if (
            torch.compiler.is_compiling()
            or get_eval_frame_callback() is not None
            or is_transformed()
            or (has_modes() and _modes_need_pytorch())
        ):
            return module._call_impl(*args, **kwargs)
        if is_observed(module.__dict__) or all_are_observed():
            return self._call_observed(module, args, kwargs)
        return self.forward(module, args, kwargs)

    def _call_observed(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Lets PyTorch run the hooks, with our forward in the place of the class's for one call."""
        holder, name = next(places_of_forward(module), ({}, ""))
        before = holder.get(name)
        holder[name] = ours = lambda *args, **kwargs: self.forward(module, args, kwargs)
        try:
            return module._call_impl(*args, **kwargs)
        finally:
            if holder.get(name) is ours and before is None:
                del holder[name]
            elif holder.get(name) is ours:
                holder[name] = before

    # Each copy of a module needs an entry of its own, however the copy is made.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(), self.options)

    def _reduce_module(self, protocol: int) -> tuple[Any, ...]:
        from .._saved import rebuild

        module = self._module()
        kind: Any = type(module)
        _, _, state, *rest = kind.__reduce_ex__(module, protocol)
        state = {name: value for name, value in state.items() if name not in ATTRIBUTES}
        return rebuild, (kind, self.role, *self.options), state, *rest

    def _replicate_module(self) -> Any:
        module = self._module()
        replica = type(module)._replicate_for_data_parallel(module)
        detach(replica)
        # A replica lasts for one step, which would not repay the tracing of a block.
        if self.role == "norm":
            type(self)(replica, self.options).attach()
        return replica


# All modules share this code, so Dynamo must not compile it for each of them.
skip_code(Entry._call.__code__)


def entry_of(module: nn.Module) -> Any:
    entry = getattr(vars(module).get("_compiled_call_impl"), "__self__", None)
    return entry if isinstance(entry, Entry) else None


def detach(module: nn.Module) -> None:
    for name in ATTRIBUTES:
        if isinstance(getattr(vars(module).get(name), "__self__", None), Entry):
            del vars(module)[name]
