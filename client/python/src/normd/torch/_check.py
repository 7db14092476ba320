"""Compares an adapter with the module that it is to take over, on a copy with random weights."""

import contextlib
import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """A check runs on the CPU, and neither sees nor changes the caller's settings."""
    with (
        torch.random.fork_rng(devices=[]),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.no_grad(),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(0)
        yield


def _random_like(tensor: torch.Tensor | None) -> torch.Tensor | None:
    if tensor is None:
        return None
    if not tensor.is_floating_point():
        return torch.zeros(tensor.shape, dtype=tensor.dtype)
    values = torch.rand(tensor.shape, dtype=torch.float32)
    if tensor.dim() < 2 or tensor.shape[1:].numel() == 1:
        return values.add_(0.5)
    return values.sub_(0.5).mul_(3 * tensor.shape[1:].numel() ** -0.5)


def _copy(module: nn.Module, tensor: Callable[[Any], Any], parameter: Callable[[Any], Any]) -> Any:
    twin = object.__new__(type(module))
    fields = vars(twin)
    for name, value in vars(module).items():
        if name.endswith("_hooks"):
            fields[name] = OrderedDict()
        elif name not in ("forward", "_compiled_call_impl"):
            fields[name] = copy.copy(value) if isinstance(value, list | dict) else value
    fields["_is_sample"] = True
    fields["_parameters"] = {name: parameter(one) for name, one in module._parameters.items()}
    fields["_buffers"] = {name: tensor(one) for name, one in module._buffers.items()}
    fields["_modules"] = {
        name: None if child is None else _copy(child, tensor, parameter)
        for name, child in module._modules.items()
    }
    return twin


def is_sample(module: nn.Module) -> bool:
    return "_is_sample" in vars(module)


def sample_of(module: nn.Module) -> Any:
    """The real weights may be on any device, and may be zeros, which would hide a difference."""

    def parameter(one: torch.Tensor | None) -> nn.Parameter | None:
        values = _random_like(one)
        return None if values is None else nn.Parameter(values, requires_grad=False)

    return _copy(module, _random_like, parameter)


def fork(sample: nn.Module) -> Any:
    """A copy that shares the parameters, and has buffers of its own."""
    return _copy(sample, copy.deepcopy, lambda one: one)


def modes(sample: nn.Module) -> tuple[bool, ...]:
    """The values of `training` to try. A check must make no exchange with other ranks."""
    exchanges = any(isinstance(part, nn.SyncBatchNorm) for part in sample.modules())
    return (False,) if exchanges else (False, True)


def outcome(module: nn.Module, run: Callable[[], Any]) -> list[torch.Tensor] | None:
    """All the tensors that a call gives or leaves, or None if it fails."""
    with torch.random.fork_rng(devices=[]):
        try:
            results = torch.utils._pytree.tree_leaves(run())
        except Exception:
            return None
    return [one for one in (*results, *module.buffers()) if one is not None]


def same(expected: Sequence[Any], actual: Sequence[Any] | None) -> bool:
    return (
        actual is not None
        and len(expected) == len(actual)
        and all(
            torch.is_tensor(a)
            and torch.is_tensor(b)
            and (a.shape, a.dtype) == (b.shape, b.dtype)
            and torch.allclose(a, b, rtol=1e-4, atol=1e-4)
            for a, b in zip(expected, actual, strict=True)
        )
    )


def _shape_of(parameter: torch.Tensor | None) -> object:
    return None if parameter is None or nn.parameter.is_lazy(parameter) else parameter.shape


def configuration(module: nn.Module) -> tuple[object, ...]:
    """Modules that agree in this need only one check between them."""
    simple = (bool, int, float, str, tuple, type(None))
    return tuple(
        (
            name,
            type(part),
            repr(
                [
                    (key, value)
                    for key, value in vars(part).items()
                    if isinstance(value, simple) and key != "layer_idx"
                ]
            ),
            repr([(key, _shape_of(one)) for key, one in part._parameters.items()]),
        )
        for name, part in module.named_modules()
    )
