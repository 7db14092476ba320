"""Tells the code of the libraries that normd knows from anyone else's, such as a patch."""

import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F

LIBRARIES = ("diffusers", "monai", "timm", "torch", "torchvision", "transformers")

#: Gives the functions of torch.nn.functional that the kernels stand in for, as they are now.
functions = operator.itemgetter(
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "rms_norm",
    "relu",
    "leaky_relu",
    "silu",
    "gelu",
)
FUNCTIONAL = vars(F)


def author_of(function: Any) -> str:
    """The name of its module. A wrapper copies `__module__`, but keeps its own globals."""
    if inspect.isbuiltin(function):
        return function.__module__ or ""
    return str(function.__globals__.get("__name__")) if inspect.isfunction(function) else ""


def is_known(function: Any) -> bool:
    library = author_of(function).partition(".")[0]
    return library in LIBRARIES and not hasattr(function, "__wrapped__")


def functions_are_known() -> bool:
    return all(map(is_known, functions(FUNCTIONAL)))


def methods_of(kind: Any) -> tuple[str, ...]:
    """The names of forward, and of the methods that it uses."""
    names = ["forward"]
    for name in names:
        used = getattr(getattr(getattr(kind, name), "__code__", None), "co_names", ())
        own = (one for one in used if one not in names and not hasattr(torch.nn.Module, one))
        names += [one for one in own if inspect.isfunction(getattr(kind, one, None))]
    return tuple(names)


def is_constant(value: Any) -> bool:
    if type(value) in (tuple, torch.Size):
        return all(map(is_constant, value))
    return value is None or type(value) in (bool, int, float, str, torch.dtype)
