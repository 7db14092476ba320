"""What every norm layer does, whichever library's layer it stands in for."""

import copy
import warnings
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from .._client import Client
from .._local import Local
from .._operations import last_axes
from . import _shortcut
from ._operator.autograd import Route, normalize, route
from ._operator.passes import OptionalTensor
from ._operator.settings import (
    NO_ACTIVATION,
    Activation,
    Lengths,
    Settings,
    as_lengths,
    rms_epsilon,
)

#: Weight, bias, running mean and running variance.
State = tuple[OptionalTensor, OptionalTensor, OptionalTensor, OptionalTensor]

_PYTORCH_DTYPES: dict[tuple[object, ...], torch.dtype] = {}


def tensor_of(module: Any, name: str) -> OptionalTensor:
    """This is several times quicker than nn.Module's own search."""
    parameters, buffers = module._parameters, module._buffers
    own = parameters if name in parameters else buffers
    tensor: OptionalTensor = own[name] if name in own else getattr(module, name)
    return tensor


def tracked_state(module: Any) -> State:
    return (
        tensor_of(module, "weight"),
        tensor_of(module, "bias"),
        tensor_of(module, "running_mean"),
        tensor_of(module, "running_var"),
    )


class Layer:
    """This goes before the class of a norm module, whose attributes it reads."""

    #: None is the default client.
    client: Client | Local | None = None
    #: Under `accelerate`, a layer gives the type that its original gives, unless `_keep_dtype`.
    _accelerated = False
    _keep_dtype = False
    #: How a layer of another library is to be read.
    _recipe: Any = None

    def _state(self: Any, x: torch.Tensor) -> State:
        return tensor_of(self, "weight"), tensor_of(self, "bias"), None, None

    def _fields(self, x: torch.Tensor) -> dict[str, Any]:
        """The fields of Settings that say which norm this is."""
        raise NotImplementedError

    def _takes(self, x: torch.Tensor) -> bool:
        return True

    def _counts(self) -> bool:
        """Whether a call adds one to `num_batches_tracked`."""
        return False

    def _tail(self) -> Sequence[torch.nn.Module]:
        """The modules that the layer runs after its norm."""
        return ()

    def _key(self) -> str:
        return "" if self.client is None else self.client._key

    def _original(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = super().forward(x)  # type: ignore[misc]
        return y.to(x.dtype) if self._keep_dtype else y

    def _route(self, x: torch.Tensor) -> tuple[Route, State]:
        # The compiler fuses a norm with its neighbours, which an operator of ours would prevent.
        if not isinstance(x, torch.Tensor) or (self._accelerated and torch.compiler.is_compiling()):
            return "pytorch", (None, None, None, None)
        state = self._state(x)
        way = route(self._key(), (x, *state))
        return (way if way == "pytorch" or self._takes(x) else "pytorch"), state

    def _forward(self, x: torch.Tensor) -> torch.Tensor:
        shortcut, state = _shortcut.find(self, x)
        if shortcut is not None:
            return self._run_tail(shortcut.run(self, state, x, None, NO_ACTIVATION, False)[0])
        way, state = self._route(x)
        return self._original(x) if way == "pytorch" else self._unfused(way, state, x)

    def _forward_padded(self, x: torch.Tensor, lengths: Lengths) -> torch.Tensor:
        """The original layer cannot stand in here, since it knows no lengths."""
        state = self._state(x)
        way = route(self._key(), (x, *state))
        if way == "operator" and self._group() is not None:
            way = "pytorch"
        if not self._takes(x):
            return self._original(x)
        return self._normalize(way, state, x, lengths=lengths)

    def _settings(self, x: torch.Tensor, weight: OptionalTensor) -> Settings:
        return Settings(self._key(), dtype=self._dtype(x, weight), **self._fields(x))

    def _settings_of_one_launch(self, x: torch.Tensor) -> Settings | None:
        """This is None unless a pass is one call of the kernels on the tensors as they are."""
        way, state = self._route(x)
        if way != "kernels" or self._group() is not None or x.numel() == 0:
            return None
        return self._settings(x, state[0])

    def _unfused(self, way: Route, state: State, x: torch.Tensor) -> torch.Tensor:
        return self._run_tail(self._normalize(way, state, x))

    def _run_tail(self, y: torch.Tensor) -> torch.Tensor:
        for module in self._tail():
            y = module(y)
        return y

    def _dtype(self, x: torch.Tensor, weight: OptionalTensor) -> torch.dtype:
        """Autocast's rules differ by device, version and library, so the original is asked."""
        if not self._accelerated or self._keep_dtype:
            return x.dtype
        weight_dtype = x.dtype if weight is None else weight.dtype
        if weight_dtype == x.dtype and not torch._C._is_any_autocast_enabled():
            return x.dtype
        device = x.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = (type(self), x.dtype, weight_dtype, device, autocast)
        if key not in _PYTORCH_DTYPES:
            count = self._fields(x).get("last_axes", 0)
            whole = range(x.dim() - count, x.dim()) if count else [1]
            shape = [extent if axis in whole else 2 for axis, extent in enumerate(x.shape)]
            # A layer's own dropout or activation must not see this call.
            alone: Any = copy.copy(self)
            alone.__dict__["_modules"] = {name: torch.nn.Identity() for name in alone._modules}
            with torch.no_grad():
                _PYTORCH_DTYPES[key] = alone._original(x.new_ones(shape)).dtype
        return _PYTORCH_DTYPES[key]

    def _normalize(
        self,
        way: Route,
        state: State,
        x: torch.Tensor,
        residual: OptionalTensor = None,
        activation: Activation = NO_ACTIVATION,
        promotes: bool = False,
        addend: OptionalTensor = None,
        tracks: bool = True,
        lengths: Lengths = None,
    ) -> torch.Tensor:
        """`promotes` lets the residual widen y. Without `tracks`, running statistics stay."""
        weight, bias, running_mean, running_var = state
        settings = self._settings(x, weight).fused(residual, activation, promotes)
        if not (tracks or settings.frozen):
            running_mean = running_var = None
        inputs = (x, weight, bias, residual, addend, as_lengths(lengths, x))
        return normalize(way, settings, inputs, running_mean, running_var, self._group())[0]

    def _group(self) -> dist.ProcessGroup | None:
        """The processes that share their statistics."""
        return None

    def _allows_single_value(self) -> bool:
        """Says what to do where a statistic of the input would cover just one value."""
        if not self._accelerated:
            warnings.warn(
                f"normd: {type(self).__name__} has one value for each statistic, so its output "
                "does not depend on its input. PyTorch refuses such a call.",
                stacklevel=2,
            )
        return not self._accelerated


class _TrackingLayer(Layer):
    def _dtype(self, x: torch.Tensor, weight: OptionalTensor) -> torch.dtype:
        """Autocast leaves batch and instance norm alone."""
        return x.dtype


class BatchLayer(_TrackingLayer):
    def _state(self: Any, x: torch.Tensor) -> State:
        if self.training and not self.track_running_stats:
            return self.weight, self.bias, None, None
        return tracked_state(self)

    def _frozen(self: Any) -> bool:
        return not self.training and tensor_of(self, "running_mean") is not None

    def _counts(self: Any) -> bool:
        return (
            bool(self.training and self.track_running_stats)
            and tensor_of(self, "num_batches_tracked") is not None
        )

    def _takes(self: Any, x: torch.Tensor) -> bool:
        self._check_input_dim(x)
        if x.numel() != x.shape[1] or self._frozen() or self._group() is not None:
            return True
        return bool(self._allows_single_value())

    def _fields(self: Any, x: torch.Tensor) -> dict[str, Any]:
        momentum = self.momentum
        if momentum is None:
            momentum = 1 / (int(self.num_batches_tracked) + 1) if self._counts() else 0.0
        return {
            "kind": "batch",
            "epsilon": float(self.eps),
            "frozen": self._frozen(),
            "momentum": float(momentum),
        }

    def _normalize(self: Any, *arguments: Any, tracks: bool = True, **options: Any) -> torch.Tensor:
        y = Layer._normalize(self, *arguments, tracks=tracks, **options)  # type: ignore[misc]
        if tracks and self._counts():
            self.num_batches_tracked.add_(1)
        return y


class SyncBatchLayer(BatchLayer):
    def _group(self: Any) -> dist.ProcessGroup | None:
        if not (self.training and dist.is_available() and dist.is_initialized()):
            return None
        group: dist.ProcessGroup | None = self.process_group or dist.group.WORLD
        return group

    def _route(self, x: torch.Tensor) -> tuple[Route, State]:
        way, state = super()._route(x)
        # The registered operators make no exchange.
        return ("pytorch" if way == "operator" and self._group() is not None else way), state

    def _forward(self, x: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling() and self._group() is not None:
            y: torch.Tensor = _forward_outside_the_graph(self, x)
            return y
        return super()._forward(x)

    def _forward_padded(self, x: torch.Tensor, lengths: Lengths) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling() and self._group() is not None:
            y: torch.Tensor = _padded_outside_the_graph(self, x, lengths)
            return y
        return super()._forward_padded(x, lengths)


_forward_outside_the_graph = torch.compiler.disable(Layer._forward)
_padded_outside_the_graph = torch.compiler.disable(Layer._forward_padded)


class InstanceLayer(_TrackingLayer):
    def _state(self: Any, x: torch.Tensor) -> State:
        return tracked_state(self)

    def _frozen(self: Any) -> bool:
        return bool(self.track_running_stats) and not self.training

    def _takes(self: Any, x: torch.Tensor) -> bool:
        self._check_input_dim(x)
        spatial = x.shape[1 - self._get_no_batch_dim() :]
        return spatial.numel() != 1 or self._frozen() or bool(self._allows_single_value())

    def _fields(self: Any, x: torch.Tensor) -> dict[str, Any]:
        momentum = self.momentum or 0.0
        return {
            "kind": "instance",
            "epsilon": float(self.eps),
            "frozen": self._frozen(),
            "momentum": float(momentum),
        }

    def _settings_of_one_launch(self: Any, x: torch.Tensor) -> Settings | None:
        batched = x.dim() != self._get_no_batch_dim()
        return Layer._settings_of_one_launch(self, x) if batched else None

    def _normalize(
        self: Any,
        way: Route,
        state: State,
        x: torch.Tensor,
        residual: OptionalTensor = None,
        *rest: Any,
        **options: Any,
    ) -> torch.Tensor:
        if x.dim() != self._get_no_batch_dim():
            return Layer._normalize(self, way, state, x, residual, *rest, **options)
        residual = None if residual is None else residual[None]
        return Layer._normalize(self, way, state, x[None], residual, *rest, **options).squeeze(0)


class GroupLayer(Layer):
    def _fields(self: Any, x: torch.Tensor) -> dict[str, Any]:
        return {"kind": "group", "epsilon": float(self.eps), "groups": self.num_groups}


class LayerNormLayer(Layer):
    def _takes(self: Any, x: torch.Tensor) -> bool:
        """For a shape that does not fit, an accelerated layer leaves the error to PyTorch."""
        shape = tuple(self.normalized_shape)
        if not self._accelerated:
            last_axes(x.shape, shape)
        return bool(shape) and x.shape[-len(shape) :] == shape

    def _fields(self: Any, x: torch.Tensor) -> dict[str, Any]:
        return {
            "kind": "layer",
            "epsilon": float(self.eps),
            "last_axes": len(self.normalized_shape),
        }


class RmsLayer(LayerNormLayer):
    def _state(self: Any, x: torch.Tensor) -> State:
        return tensor_of(self, "weight"), None, None, None

    def _fields(self: Any, x: torch.Tensor) -> dict[str, Any]:
        epsilon = rms_epsilon(self.eps, x.dtype)
        return {"kind": "rms", "epsilon": epsilon, "last_axes": len(self.normalized_shape)}
